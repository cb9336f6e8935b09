#pragma once

#include "backends/cuda/kernels/matmul_args.h"
#include "backends/cuda/kernels/picks.h"

// Routing, with the CPU's bits. The experts themselves are a grouped matmul.
namespace isoline::backends::cuda::kernels {

// One warp takes a row. Shared memory has the chosen experts by logit, and then by number.
ISOLINE_DEVICE void route(const RouterArgs& args) {
  const uint32_t row = block_x();
  if (row >= load(&args.rows->count)) return;
  const float* logits = floats_of(args.logits, row);
  float max = 0;
  uint64_t last = 0;
  for (uint32_t slot = 0; slot < args.top_k; ++slot) {
    uint64_t best = 0;
    ISOLINE_UNROLL_BY_4
    for (uint32_t expert = lane_index(); expert < args.experts; expert += kWarpSize) {
      const uint64_t key = rank_key(load(logits + expert), expert);
      if (slot == 0 || key < last) best = larger(best, key);
    }
    last = largest_of_lanes(kWarpSize, best);
    if (slot == 0) max = logit_in(last);
    if (lane_index() == 0) store_shared(4 * slot, ~static_cast<uint32_t>(last));
  }
  barrier();
  for (uint32_t slot = lane_index(); slot < args.top_k; slot += kWarpSize) {
    const auto expert = load_shared<uint32_t>(4 * slot);
    uint32_t place = 0;
    for (uint32_t i = 0; i < args.top_k; ++i)
      place += load_shared<uint32_t>(4 * i) < expert ? 1 : 0;
    store_shared(4 * (args.top_k + place), expert);
  }
  barrier();

  const auto chosen = [&](uint32_t slot) { return load_shared<uint32_t>(4 * (args.top_k + slot)); };
  const auto score = [&](uint32_t expert) {
    const float logit = load(logits + expert);
    return args.is_softmax ? exp_of(logit - max) : activate(ActivationFn::kSigmoid, logit);
  };
  float total = 0;
  ISOLINE_UNROLL_BY_4
  for (uint32_t expert = lane_index() % kSumLanes; expert < args.experts; expert += kSumLanes) {
    total += score(expert);
  }
  total = sum_of_lanes(kSumLanes, total);
  // A NaN must not be lost with an expert that was not chosen.
  if (total < kInfinity && (args.renormalizes || !args.is_softmax)) {
    total = args.renormalizes ? 0 : 1;
    for (uint32_t slot = 0; slot < args.top_k && args.renormalizes; ++slot)
      total += score(chosen(slot));
  }
  float* routes = floats_of(args.routes, row);
  for (uint32_t slot = lane_index(); slot < args.top_k; slot += kWarpSize) {
    store(routes + slot, static_cast<float>(chosen(slot)));
    store(routes + args.top_k + slot, score(chosen(slot)) / total);
  }
}

// One warp turns each expert's count, in shared memory, into its first place, and lists the spans.
ISOLINE_DEVICE void lay_out_spans(const SortArgs& args) {
  const uint32_t each = ceil_div(args.experts, kWarpSize);
  const uint32_t end = smaller(args.experts, (lane_index() + 1) * each);
  uint64_t total = 0;  // Spans in the high half, and picks in the low.
  for (uint32_t expert = lane_index() * each; expert < end; ++expert) {
    const auto count = load_shared<uint32_t>(4 * expert);
    total += (count > 0 ? uint64_t{1} << 32U : 0) + count;
  }
  uint64_t before = 0;
  ISOLINE_UNROLL
  for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
    const uint64_t others = shuffle_xor(total, distance);
    if ((lane_index() & distance) != 0) before += others;
    total += others;
  }
  auto span = static_cast<uint32_t>(before >> 32U);
  auto first = static_cast<uint32_t>(before);
  for (uint32_t expert = lane_index() * each; expert < end; ++expert) {
    const auto count = load_shared<uint32_t>(4 * expert);
    if (count > 0) store(args.sorted.spans + span++, ExpertSpan{expert, first, count});
    store_shared(4 * expert, first);
    first += count;
  }
  for (span = static_cast<uint32_t>(total >> 32U) + lane_index(); span < args.experts;
       span += kWarpSize) {
    store(args.sorted.spans + span, ExpertSpan{});
  }
}

// A counting sort, in one block.
ISOLINE_DEVICE void sort_picks(const SortArgs& args) {
  const uint32_t picks = load(&args.rows->count) * args.picks.top_k;
  for (uint32_t expert = thread_index(); expert < args.experts; expert += thread_count()) {
    store_shared(4 * expert, 0U);
  }
  barrier();
  ISOLINE_UNROLL_BY_4
  for (uint32_t pick = thread_index(); pick < picks; pick += thread_count()) {
    atomic_increment_shared(4 * expert_of(args.picks, pick));
  }
  barrier();
  if (warp_index() == 0) lay_out_spans(args);
  barrier();
  ISOLINE_UNROLL_BY_4
  for (uint32_t pick = thread_index(); pick < picks; pick += thread_count()) {
    store(args.sorted.picks + atomic_increment_shared(4 * expert_of(args.picks, pick)), pick);
  }
}

// A row's slots are in the order of the experts' numbers.
ISOLINE_DEVICE void combine_picks(const CombineArgs& args) {
  const uint32_t row = block_x();
  const uint32_t column = block_y() * kElementwiseThreads + thread_index();
  if (row >= load(&args.rows->count) || column >= args.width) return;
  const uint32_t top_k = args.picks.top_k;
  const float* shares = floats_of(args.picks.routes, row) + top_k;
  float total = 0;
  ISOLINE_UNROLL_BY_4
  for (uint32_t slot = 0; slot < top_k; ++slot) {
    total =
        fmaf(load(floats_of(args.sums, row * top_k + slot) + column), load(shares + slot), total);
  }
  if (args.residual.data != nullptr) total += load(floats_of(args.residual, row) + column);
  store_element(args.out, row, column, total);
}

}  // namespace isoline::backends::cuda::kernels
