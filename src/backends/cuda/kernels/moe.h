#pragma once

#include "backends/cuda/kernels/matmul_args.h"
#include "backends/cuda/kernels/picks.h"

// Routing, with the CPU's bits. The experts themselves are a grouped matmul.
namespace isoline::backends::cuda::kernels {

// Leaves at `sums` the sum of each group's two largest logits, and after them whether it is chosen.
template <typename Logit>
ISOLINE_DEVICE void choose_groups(const RouterArgs& args, uint32_t sums, Logit logit_of) {
  const uint32_t size = args.experts / args.groups;
  for (uint32_t group = lane_index(); group < args.groups; group += kWarpSize) {
    float best = -kInfinity;
    float second = -kInfinity;
    for (uint32_t i = 0; i < size; ++i) {
      const float logit = logit_of(group * size + i);
      second = larger(second, smaller(best, logit));
      best = larger(best, logit);
    }
    store_shared(sums + 4 * group, best + second);
  }
  barrier_among(kWarpSize);
  for (uint32_t group = lane_index(); group < args.groups; group += kWarpSize) {
    const auto key = [&](uint32_t i) { return rank_key(load_shared<float>(sums + 4 * i), i); };
    uint32_t better = 0;
    for (uint32_t other = 0; other < args.groups; ++other)
      better += key(other) > key(group) ? 1 : 0;
    store_shared(sums + 4 * (args.groups + group), better < args.top_groups ? 1U : 0U);
  }
  barrier_among(kWarpSize);
}

// One warp takes a row. Shared memory has the chosen experts by logit, then by number, and then the
// groups.
ISOLINE_DEVICE void route(const RouterArgs& args) {
  const uint32_t row = block_x();
  if (row >= load(&args.rows->count)) return;
  const float* logits = floats_of(args.logits, row);
  const auto biased = [&](uint32_t expert) {
    return load(logits + expert) + load(args.biases + expert);
  };
  const bool has_groups = args.top_groups < args.groups;
  if (has_groups) choose_groups(args, 8 * args.top_k, biased);
  const auto is_eligible = [&](uint32_t expert) {
    return !has_groups ||
           load_shared<uint32_t>(8 * args.top_k +
                                 4 * (args.groups + expert * args.groups / args.experts)) != 0;
  };
  float max = 0;
  uint64_t last = 0;
  for (uint32_t slot = 0; slot < args.top_k; ++slot) {
    uint64_t best = 0;
    ISOLINE_UNROLL_BY_4
    for (uint32_t expert = lane_index(); expert < args.experts; expert += kWarpSize) {
      const uint64_t key = rank_key(is_eligible(expert) ? biased(expert) : -kInfinity, expert);
      if (slot == 0 || key < last) best = larger(best, key);
    }
    last = largest_of_lanes(kWarpSize, best);
    if (slot == 0) max = logit_in(last);
    if (lane_index() == 0) store_shared(4 * slot, ~static_cast<uint32_t>(last));
  }
  barrier_among(kWarpSize);
  for (uint32_t slot = lane_index(); slot < args.top_k; slot += kWarpSize) {
    const auto expert = load_shared<uint32_t>(4 * slot);
    uint32_t place = 0;
    for (uint32_t i = 0; i < args.top_k; ++i)
      place += load_shared<uint32_t>(4 * i) < expert ? 1 : 0;
    store_shared(4 * (args.top_k + place), expert);
  }
  barrier_among(kWarpSize);

  const auto chosen = [&](uint32_t slot) { return load_shared<uint32_t>(4 * (args.top_k + slot)); };
  const auto score = [&](uint32_t expert) {
    const float logit = load(logits + expert);
    return args.is_softmax ? exp_of(logit - max) : logit;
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
    total += args.epsilon;
  }
  float* routes = floats_of(args.routes, row);
  for (uint32_t slot = lane_index(); slot < args.top_k; slot += kWarpSize) {
    store(routes + slot, static_cast<float>(chosen(slot)));
    store(routes + args.top_k + slot,
          score(chosen(slot)) / total * load(args.factors + chosen(slot)));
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
  const uint64_t before = sum_of_earlier_lanes(total);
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

// Four columns. A row's slots are in the order of the experts' numbers.
ISOLINE_DEVICE void combine_columns(const CombineArgs& args, uint32_t column) {
  const uint32_t row = block_x();
  const uint32_t top_k = args.picks.top_k;
  const float* shares = floats_of(args.picks.routes, row) + top_k;
  Floats4 totals{};
  ISOLINE_UNROLL_BY_4
  for (uint32_t slot = 0; slot < top_k; ++slot) {
    const auto sums = load_as<Floats4>(floats_of(args.sums, row * top_k + slot) + column);
    const float share = load(shares + slot);
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 4; ++i) totals[i] = fmaf(sums[i], share, totals[i]);
  }
  if (args.residual.data != nullptr) {
    totals = plus(totals, load_elements(args.residual, row, column));
  }
  store_elements(args.out, row, column, totals);
}

ISOLINE_DEVICE void combine_picks(const CombineArgs& args) {
  const uint32_t column = 4 * (block_y() * kElementwiseThreads + thread_index());
  if (block_x() < load(&args.rows->count) && column < args.width) combine_columns(args, column);
}

}  // namespace isoline::backends::cuda::kernels
