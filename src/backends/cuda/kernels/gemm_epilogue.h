#pragma once

#include "backends/cuda/kernels/activation.h"
#include "backends/cuda/kernels/gemm_task.h"

// The epilogue of the matmuls whose sums go through shared memory.
namespace isoline::backends::cuda::kernels {

// A thread has four channels, and takes several tokens at a time, so that each branch serves many.
template <uint32_t kTokens, uint32_t kThreads, bool kIsGated, uint32_t kChannels>
ISOLINE_DEVICE void finish_quads(const GemmArgs& args, const GemmTask<kChannels>& task,
                                 uint32_t sums, uint32_t first) {
  constexpr uint32_t kQuads = kChannels / (kIsGated ? 8 : 4);
  constexpr uint32_t kStep = kThreads / kQuads;
  constexpr uint32_t kBatch = kTokens >= 4 * kStep ? 4 : kTokens >= 2 * kStep ? 2 : 1;
  const uint32_t strip = thread_index() % kQuads / 4 * (kIsGated ? 2 : 1);
  const uint32_t own = thread_index() % 4 * 4;
  const uint32_t end = smaller(task.tokens(), first + kTokens);
  if (strip >= task.strips() || first + thread_index() / kQuads >= end) return;
  const uint32_t channel = task.first_channel(strip) + own;
  const Affine affine = task.affine(strip, channel);
  const Affine affine_of_up = kIsGated ? task.affine(strip + 1, channel) : affine;

  ISOLINE_NO_UNROLL
  for (uint32_t start = first + thread_index() / kQuads; start < end; start += kBatch * kStep) {
    uint32_t picks[kBatch] = {};
    Floats4 y[kBatch];
    Floats4 others[kBatch] = {};
    const auto for_each = [&](const auto& use) {
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kBatch; ++i) use(i);
    };
    const auto join_with = [&](const Rows& rows, auto join) {
      if (kIsGated || rows.data == nullptr) return;
      for_each([&](uint32_t i) {
        if (picks[i] != kNoIndex) others[i] = load_as<Floats4>(floats_of(rows, picks[i]) + channel);
      });
      for_each([&](uint32_t i) { y[i] = join(y[i], others[i]); });
    };
    const auto add = [](const Floats4& a, const Floats4& b) { return plus(a, b); };
    for_each([&](uint32_t i) {
      const uint32_t token = start + i * kStep < end ? start + i * kStep : start;
      const uint32_t at = sums + task.sum_at(token - first, strip * kStripChannels + own);
      picks[i] = start + i * kStep < end ? task.stored_pick(token) : kNoIndex;
      y[i] = load_shared<Floats4>(at);
      if (kIsGated) others[i] = affine_of_up(load_shared<Floats4>(at + 4 * kStripChannels));
    });
    join_with(args.partial, add);
    for_each([&](uint32_t i) { y[i] = affine(y[i]); });
    activate_all(args.fn, y);
    if (kIsGated) for_each([&](uint32_t i) { y[i] = times(y[i], others[i]); });
    join_with(args.multiplier, [](const Floats4& a, const Floats4& b) { return times(a, b); });
    join_with(args.residual, add);
    with_constant_type(task.out(), [&](const Rows& out) {
      for_each([&](uint32_t i) {
        if (picks[i] != kNoIndex) store_elements(out, picks[i], channel, y[i]);
      });
    });
  }
}

// Finishes and stores kTokens tokens from `first` on, whose sums are at `sums`.
template <uint32_t kTokens, uint32_t kThreads, uint32_t kChannels>
ISOLINE_DEVICE void finish_tile(const GemmArgs& args, const GemmTask<kChannels>& task,
                                uint32_t sums, uint32_t first) {
  args.is_gated ? finish_quads<kTokens, kThreads, true>(args, task, sums, first)
                : finish_quads<kTokens, kThreads, false>(args, task, sums, first);
}

}  // namespace isoline::backends::cuda::kernels
