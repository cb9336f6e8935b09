// A small pipelined matmul, in which the emulator must find each mistake that is planted.

#include <gmock/gmock.h>

#include "backends/cuda/kernels/gemm_pipeline.h"
#include "emulator/memory.h"

namespace isoline::emulator {
namespace {

using namespace backends::cuda;
using namespace backends::cuda::kernels;
using ::testing::HasSubstr;
using ::testing::Optional;

enum class Mistake : uint8_t {
  kNone,
  kNoBarrierAfterCopies,
  kNoBarrierBeforeReuse,
  kShortWait,
  kNoLastWait,
  kOverread,
  kMisalignedRead,
  kBeyondSharedMemory,
  kDivergentBarrier,
  kDivergentMma,
  kEarlyRead,
  kEarlyStore,
  kWrongFragment,
  kNoSwizzle,
  kStridedStores,
};

// Rows 0 to 15 are A. The next 16 are B, half for each of two warps.
constexpr uint32_t kRows = 32;
constexpr uint32_t kStages = 3;
constexpr uint32_t kDepth = kStages * 64;
constexpr uint32_t kStageBytes = kRows * kRowBytes;
constexpr uint32_t kThreads = 64;

struct Args {
  Mistake mistake;
  const std::byte* rows;
  float* sums;  // By element of the fragment, and then by thread.
};

void multiply(const Args& args) {
  using enum Mistake;
  const auto has = [&](Mistake mistake) { return args.mistake == mistake; };
  const auto at = [&](uint32_t stage, uint32_t row, uint32_t piece) {
    const uint32_t buffer = has(kBeyondSharedMemory) ? stage : stage % 2;
    return buffer * kStageBytes +
           (has(kNoSwizzle) ? row * kRowBytes + piece * 16 : swizzled(row, piece));
  };
  const auto fetch = [&](uint32_t stage) {
    const uint32_t shift = has(kOverread) ? 16 : has(kMisalignedRead) ? 8 : 0;
    for (uint32_t i = thread_index(); i < kRows * 8; i += kThreads) {
      const uint32_t offset = i / 8 * 2 * kDepth + stage * kRowBytes + i % 8 * 16 + shift;
      copy_async(at(stage, i / 8, i % 8), args.rows + offset, 16);
    }
  };

  Floats4 sums{};
  const uint32_t lane = lane_index();
  fetch(0);
  commit_copies();
  if (has(kEarlyRead)) sums[0] = load(args.sums);
  if (!has(kEarlyStore)) kernels::wait_for_earlier_kernels();
  for (uint32_t stage = 0; stage < kStages; ++stage) {
    if (stage + 1 < kStages) fetch(stage + 1);
    commit_copies();
    has(kShortWait) ? kernels::wait_for_copies<2>() : kernels::wait_for_copies<1>();
    if (!has(kNoBarrierAfterCopies)) kernels::barrier();
    for (uint32_t piece = 0; piece < 8; piece += 2) {
      Words4 a = load_matrices(at(stage, lane % 16, piece + lane / 16));
      const Words4 b =
          load_matrices(at(stage, 16 + warp_index() * 8 + lane % 8, piece + lane / 8 % 2));
      if (has(kWrongFragment)) std::swap(a[1], a[2]);
      if (!has(kDivergentMma) || lane != 5) mma_bf16(sums, a, b[0], b[1]);
    }
    if (has(kDivergentBarrier) && warp_index() == 1 && stage + 1 == kStages) continue;
    if (!has(kNoBarrierBeforeReuse)) kernels::barrier();
  }
  if (has(kNoLastWait)) fetch(0);
  for (uint32_t e = 0; e < 4; ++e) {
    const uint32_t index =
        has(kStridedStores) ? 4 * thread_index() + e : e * kThreads + thread_index();
    store(args.sums + index, sums[e]);
  }
}

ISOLINE_KERNEL(planted, Args, kThreads, multiply)

float element(uint32_t row, uint32_t k) { return static_cast<float>((row * 31 + k * k) % 13) - 6; }

struct Outcome {
  std::optional<std::string> fault;
  bool is_right = true;
  Traffic traffic;
};

Outcome outcome_of(Mistake mistake, bool is_reversed = false) {
  std::vector<Bf16> rows;
  for (uint32_t i = 0; i < kRows * kDepth; ++i)
    rows.push_back(to_bf16(element(i / kDepth, i % kDepth)));
  const uint64_t input = allocate(2 * rows.size());
  const uint64_t output = allocate(sizeof(Floats4) * kThreads);
  std::memcpy(find_bytes(input, 0), rows.data(), 2 * rows.size());
  is_written(output) = mistake != Mistake::kEarlyStore;  // As if by an earlier kernel.
  const Args args{mistake, std::bit_cast<std::byte*>(input), std::bit_cast<float*>(output)};

  Outcome outcome;
  outcome.fault = run({.kernel = &planted_kernel,
                       .threads = kThreads,
                       .shared_bytes = 2 * kStageBytes,
                       .args = &args,
                       .starts_early = true,
                       .is_reversed = is_reversed,
                       .traffic = &outcome.traffic});
  const auto* sums = reinterpret_cast<const float*>(find_bytes(output, 0));
  for (uint32_t i = 0; i < 4 * kThreads; ++i) {
    const auto [m, n] = place_in_c(static_cast<int>(i % 32), static_cast<int>(i / kThreads));
    float exact = 0;
    for (uint32_t k = 0; k < kDepth; ++k)
      exact += element(m, k) * element(16 + i / 32 % 2 * 8 + n, k);
    outcome.is_right &= sums[i] == exact;
  }
  release(input);
  release(output);
  return outcome;
}

TEST(Emulator, FindsNothingInASoundKernel) {
  for (const bool is_reversed : {false, true}) {
    const auto [fault, is_right, traffic] = outcome_of(Mistake::kNone, is_reversed);
    EXPECT_EQ(fault, std::nullopt);
    EXPECT_TRUE(is_right);
    EXPECT_EQ(traffic.shared_passes, traffic.least_shared_passes);
    EXPECT_EQ(traffic.sectors, traffic.least_sectors);
  }
}

TEST(Emulator, NamesEachFaultWhicheverWarpRunsFirst) {
  using enum Mistake;
  const std::vector<std::pair<Mistake, const char*>> cases{
      {kNoBarrierAfterCopies, "shared memory"},
      {kNoBarrierBeforeReuse, "a race in shared memory"},
      {kShortWait, "has not been waited for"},
      {kNoLastWait, "never waited for"},
      {kOverread, "outside any allocation"},
      {kMisalignedRead, "a misaligned address"},
      {kBeyondSharedMemory, "beyond shared memory"},
      {kEarlyRead, "what kernels write, before waiting"},
      {kEarlyStore, "a store before waiting"},
      {kDivergentBarrier, "do not all reach a barrier"},
      {kDivergentMma, "do not all reach an instruction"}};
  for (const bool is_reversed : {false, true}) {
    for (const auto& [mistake, words] : cases) {
      EXPECT_THAT(outcome_of(mistake, is_reversed).fault, Optional(HasSubstr(words)))
          << static_cast<int>(mistake);
    }
  }
  EXPECT_TRUE(outcome_of(kNone).is_right) << "a fault must leave nothing behind";
}

TEST(Emulator, GivesAWrongResultForAWrongFragment) {
  EXPECT_FALSE(outcome_of(Mistake::kWrongFragment).is_right);
}

TEST(Emulator, CountsBankConflictsAndUncoalescedAccesses) {
  const Outcome unswizzled = outcome_of(Mistake::kNoSwizzle);
  EXPECT_TRUE(unswizzled.is_right);
  EXPECT_GT(unswizzled.traffic.shared_passes, 4 * unswizzled.traffic.least_shared_passes);
  const Traffic strided = outcome_of(Mistake::kStridedStores).traffic;
  EXPECT_EQ(strided.sectors - strided.least_sectors, 3 * sizeof(Floats4) * kThreads / 32);
}

}  // namespace
}  // namespace isoline::emulator
