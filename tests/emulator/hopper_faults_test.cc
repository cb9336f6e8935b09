// A small warp-specialized matmul, and other ways to wait, with mistakes planted in them.

#include <gmock/gmock.h>

#include "backends/cuda/kernels/wgmma.h"
#include "emulator/captured_graph.h"
#include "emulator/memory.h"

namespace isoline::backends::cuda::kernels {
namespace {

using emulator::allocate;
using emulator::find_bytes;
using ::testing::HasSubstr;
using ::testing::Optional;

enum class Slip : uint8_t {
  kNone,
  kUnfencedInit,
  kNoProxyFence,
  kNoWaitForFilling,
  kNoWaitForEmptying,
  kReleaseBeforeTheWait,
  kWrongParity,
  kTooFewBytes,
  kTooManyBytes,
  kNoWgmmaFence,
  kIdleWarp,
  kNoLastWait,
  kWrongDescriptor,
};

// Each record is 64 swizzled rows of A. B follows them, and every row of it is 1 and 0 in turn.
constexpr uint32_t kRecords = 3;
constexpr uint32_t kOperandBytes = 64 * kRowBytes;
constexpr uint32_t kFilled = 2 * kOperandBytes;
constexpr uint32_t kEmptied = kFilled + 8;

struct SlipArgs {
  Slip slip;
  const std::byte* records;
  float* sums;
};

void produce(const SlipArgs& args) {
  using enum Slip;
  for (uint32_t record = 0; record < kRecords; ++record) {
    if (args.slip != kNoWaitForEmptying) wait_for_phase(kEmptied, (record + 1) % 2);
    const uint32_t more = args.slip == kTooManyBytes ? 16 : 0;
    arrive_expecting(kFilled, args.slip == kTooFewBytes ? 0 : kOperandBytes + more);
    if (lane_index() == 0)
      copy_bulk(0, args.records + record * kOperandBytes, kOperandBytes, kFilled);
    for (uint32_t at = 16 * lane_index(); at < kOperandBytes; at += 16 * kWarpSize) {
      copy_async(kOperandBytes + at, args.records + kRecords * kOperandBytes, 16);
    }
    arrive_after_copies(kFilled);
  }
}

void consume(const SlipArgs& args) {
  using enum Slip;
  Floats4 sums[8] = {};
  for (uint32_t record = 0; record < kRecords; ++record) {
    if (args.slip != kNoWaitForFilling || record == 0) {
      wait_for_phase(kFilled, args.slip == kWrongParity ? 0 : record % 2);
    }
    if (args.slip != kNoProxyFence) fence_async_proxy();
    if (args.slip != kNoWgmmaFence) begin_wgmmas();
    for (uint32_t along = 0; along < kRowBytes; along += 32) {
      if (args.slip == kIdleWarp && warp_index() == 2) break;
      wgmma<DType::kBf16>(sums, descriptor_of(args.slip == kWrongDescriptor ? 0 : along),
                          descriptor_of(kOperandBytes + along));
    }
    commit_wgmmas();
    if (args.slip == kReleaseBeforeTheWait) arrive(kEmptied);
    if (args.slip != kNoLastWait || record + 1 < kRecords) wait_for_wgmmas<0>();
    if (args.slip != kReleaseBeforeTheWait) arrive(kEmptied);
  }
  store(args.sums + thread_index(), sums[7][3]);
}

void multiply_in_a_ring(const SlipArgs& args) {
  if (thread_index() == 0) {
    init_mbarrier(kFilled, 1 + kWarpSize);
    init_mbarrier(kEmptied, 4);
  }
  if (args.slip != Slip::kUnfencedInit) fence_async_proxy();
  barrier();
  warpgroup_index() == 0 ? consume(args) : produce(args);
}

ISOLINE_KERNEL(ring, SlipArgs, kWarpgroupSize + kWarpSize, multiply_in_a_ring)

float weight(uint32_t row, uint32_t k) { return static_cast<float>((row * 31 + k * k) % 13); }

// A wrong result counts as the fault "wrong".
std::optional<std::string> fault_with(Slip slip, bool is_reversed, bool is_on_hopper = true) {
  const uint64_t records = allocate(kRecords * kOperandBytes + 16);
  std::fill_n(reinterpret_cast<uint32_t*>(find_bytes(records + kRecords * kOperandBytes, 16)), 4,
              pack_bf16(1, 0));
  const uint64_t sums = allocate(4 * kWarpgroupSize);
  std::array<float, 64> exact{};
  for (uint32_t i = 0; i < 64 * 64 * kRecords; ++i) {
    const uint32_t row = i % 64;
    const uint32_t k = i / 64;
    const uint32_t at = k / 64 * kOperandBytes + swizzled(row, k % 64 / 8) + k % 8 * 2;
    *reinterpret_cast<Bf16*>(find_bytes(records + at, 2)) = to_bf16(weight(row, k));
    exact[row] += k % 2 == 0 ? weight(row, k) : 0;
  }
  const SlipArgs args{slip, std::bit_cast<std::byte*>(records), std::bit_cast<float*>(sums)};
  std::optional<std::string> fault = emulator::run({.kernel = &ring_kernel,
                                                    .threads = ring_kernel.most_threads,
                                                    .shared_bytes = kEmptied + 8,
                                                    .args = &args,
                                                    .is_on_hopper = is_on_hopper,
                                                    .is_reversed = is_reversed});
  for (uint32_t thread = 0; thread < kWarpgroupSize && !fault; ++thread) {
    const float sum = reinterpret_cast<const float*>(find_bytes(sums, 0))[thread];
    if (sum != exact[thread / 32 * 16 + 8 + thread % 32 / 4]) fault = "wrong";
  }
  return fault;
}

TEST(Hopper, EachMistakeIsFoundWhicheverWarpRunsFirst) {
  using enum Slip;
  const std::vector<std::pair<Slip, const char*>> cases{
      {kUnfencedInit, "without a proxy fence"},
      {kNoProxyFence, "without a proxy fence"},
      {kNoWaitForFilling, ""},
      {kNoWaitForEmptying, "a race in shared memory"},
      {kReleaseBeforeTheWait, "a race in shared memory"},
      {kWrongParity, ""},
      {kTooFewBytes, "never ends"},
      {kTooManyBytes, "never ends"},
      {kNoWgmmaFence, "without wgmma.fence"},
      {kIdleWarp, "do not all reach a wgmma"},
      {kNoLastWait, "never waited for"},
      {kWrongDescriptor, "wrong"}};
  for (const bool is_reversed : {false, true}) {
    for (const auto& [slip, words] : cases) {
      EXPECT_THAT(fault_with(slip, is_reversed), Optional(HasSubstr(words)))
          << static_cast<int>(slip);
    }
    EXPECT_EQ(fault_with(kNone, is_reversed), std::nullopt);
  }
  EXPECT_THAT(fault_with(kNone, false, /*is_on_hopper=*/false), Optional(HasSubstr("only sm_90a")));
}

enum class PairSlip : uint8_t { kNone, kNoFirstBarrier, kNoLastBarrier, kOtherSource };

struct PairArgs {
  PairSlip slip;
  const std::byte* from;
};

void copy_as_a_pair(const PairArgs& args) {
  using enum PairSlip;
  constexpr uint32_t kMbarrier = 32;
  if (thread_index() == 0) init_mbarrier(kMbarrier, 1);
  fence_async_proxy();
  args.slip == kNoFirstBarrier ? barrier() : pair_barrier();
  arrive_expecting(kMbarrier, 32);
  if (const uint32_t owner = lane_index(); owner < 2) {
    const uint32_t half = args.slip == kOtherSource ? block_x() : owner;
    copy_bulk_to_pair(16 * owner, args.from + 16 * half, 16, kMbarrier, owner);
  }
  wait_for_phase(kMbarrier, 0);
  if (args.slip != kNoLastBarrier) pair_barrier();
}

ISOLINE_KERNEL(pair, PairArgs, kWarpSize, copy_as_a_pair)

TEST(Pairs, MustActAlikeAndOnlyWhileBothRun) {
  using enum PairSlip;
  for (const bool is_reversed : {false, true}) {
    const auto fault_of = [&](PairSlip slip, uint32_t cluster = 2) {
      const PairArgs args{slip, std::bit_cast<std::byte*>(allocate(32))};
      return emulator::run({.kernel = &pair_kernel,
                            .grid_x = 2,
                            .shared_bytes = 40,
                            .cluster = cluster,
                            .args = &args,
                            .is_reversed = is_reversed});
    };
    EXPECT_EQ(fault_of(kNone), std::nullopt);
    EXPECT_THAT(fault_of(kNone, 1), Optional(HasSubstr("without a cluster")));
    EXPECT_THAT(fault_of(kNoFirstBarrier), Optional(HasSubstr("may not be running")));
    EXPECT_THAT(fault_of(kNoLastBarrier), Optional(HasSubstr("may still use")));
    EXPECT_THAT(fault_of(kOtherSource), Optional(HasSubstr("different calls")));
  }
}

struct TurnArgs {
  bool gives_too_soon;
  uint32_t awaited;
};

void hand_on_a_word(const TurnArgs& args) {
  if (warp_index() == 1) {
    wait_for_turn<2>(args.awaited, 2 * kWarpSize);
    load_shared<uint32_t>(0);
    return;
  }
  if (args.gives_too_soon) give_turn<2>(0, 2 * kWarpSize);
  if (lane_index() == 0) store_shared(0, 1U);
  if (!args.gives_too_soon) give_turn<2>(0, 2 * kWarpSize);
}

ISOLINE_KERNEL(turns, TurnArgs, 2 * kWarpSize, hand_on_a_word)

TEST(Turns, OrderOnlyWhatCameBeforeTheGiving) {
  for (const bool is_reversed : {false, true}) {
    const auto fault_of = [&](const TurnArgs& args) {
      return emulator::run({.kernel = &turns_kernel,
                            .threads = 2 * kWarpSize,
                            .shared_bytes = 4,
                            .args = &args,
                            .is_reversed = is_reversed});
    };
    EXPECT_EQ(fault_of({false, 0}), std::nullopt);
    EXPECT_THAT(fault_of({true, 0}), Optional(HasSubstr("a race in shared memory")));
    EXPECT_THAT(fault_of({false, 1}), Optional(HasSubstr("do not all reach a barrier")));
  }
}

struct SettledArgs {
  uint32_t* word;
  bool writes;
};

void write_or_fetch_early(const SettledArgs& args) {
  if (!args.writes && lane_index() == 0) copy_async_settled(0, args.word, 4);
  commit_copies();
  wait_for_copies<0>();
  wait_for_earlier_kernels();
  if (args.writes && lane_index() == 0) store(args.word, 1U);
}

ISOLINE_KERNEL(settled, SettledArgs, kWarpSize, write_or_fetch_early)

TEST(SettledCopies, MayNotReadWhatTheKernelBeforeWrites) {
  auto* word = std::bit_cast<uint32_t*>(allocate(16));
  const auto fault_of = [](const SettledArgs& args) {
    return emulator::run(
        {.kernel = &settled_kernel, .shared_bytes = 16, .args = &args, .starts_early = true});
  };
  EXPECT_EQ(fault_of({word, true}), std::nullopt);
  EXPECT_THAT(fault_of({word, false}), Optional(HasSubstr("the kernel before writes")));
  EXPECT_EQ(fault_of({word, false}), std::nullopt);
}

struct SumArgs {
  uint32_t waits_for;  // So many blocks, or none.
  uint32_t stride;
  uint16_t* parts;
  uint32_t* counter;
};

// Neighbouring blocks write halves of one word, which is no race.
void sum_across_blocks(const SumArgs& args) {
  if (thread_index() == 0) store(args.parts + block_x() * args.stride, uint16_t{1});
  if (args.waits_for > 0 ? !is_last_block(args.counter, args.waits_for) : block_x() != 0) return;
  barrier();
  if (thread_index() < grid_x()) load(args.parts + thread_index());
}

ISOLINE_KERNEL(across_blocks, SumArgs, kWarpSize, sum_across_blocks)

TEST(Blocks, RaceUnlessTheLastHasWaitedForAll) {
  const auto fault_of = [](uint32_t waits_for, uint32_t stride, bool is_reversed) {
    const uint64_t counter = allocate(4);
    std::fill_n(find_bytes(counter, 4), 4, std::byte{});
    const SumArgs args{waits_for, stride, std::bit_cast<uint16_t*>(allocate(8)),
                       std::bit_cast<uint32_t*>(counter)};
    return emulator::run(
        {.kernel = &across_blocks_kernel, .grid_x = 4, .args = &args, .is_reversed = is_reversed});
  };
  for (const bool is_reversed : {false, true}) {
    EXPECT_EQ(fault_of(4, 1, is_reversed), std::nullopt);
    for (const auto& [waits_for, stride] : {std::pair(0, 1), {3, 1}, {4, 0}}) {
      EXPECT_THAT(fault_of(waits_for, stride, is_reversed), Optional(HasSubstr("between blocks")));
    }
  }
}

// The third launch is on a branch of the graph, and writes where the first or the second does.
TEST(Launches, RaceUnlessOneWaitsForTheOther) {
  const auto fault_of = [](size_t shared_with) -> std::optional<std::string> {
    const auto own = [] { return SumArgs{.parts = std::bit_cast<uint16_t*>(allocate(8))}; };
    const std::array args{own(), own()};
    emulator::CapturedGraph<const SumArgs*> graph;
    const size_t first = graph.add(args.data(), {});
    graph.add(&args[1], {first});
    graph.add(&args[shared_with], {first});
    for (const auto& [task, unordered] : graph.in_order(/*takes_last=*/false)) {
      const emulator::Launch launch{
          .kernel = &across_blocks_kernel, .args = task, .unordered = unordered};
      if (std::optional<std::string> fault = emulator::run(launch)) return fault;
    }
    return std::nullopt;
  };
  EXPECT_EQ(fault_of(0), std::nullopt);
  EXPECT_THAT(fault_of(1), Optional(HasSubstr("between blocks")));
}

}  // namespace
}  // namespace isoline::backends::cuda::kernels
