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

// Weighs the experts that `route` has chosen. `max` is the largest logit.
ISOLINE_DEVICE void store_routes(const RouterArgs& args, uint32_t logits_at, float max) {
  const auto chosen = [&](uint32_t slot) { return load_shared<uint32_t>(4 * slot); };
  const auto score = [&](uint32_t expert) {
    const auto logit = load_shared<float>(logits_at + 4 * expert);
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
    ISOLINE_UNROLL_BY_4
    for (uint32_t slot = 0; slot < (args.renormalizes ? args.top_k : 0); ++slot)
      total += score(chosen(slot));
    total += args.epsilon;
  }
  float* routes = floats_of(args.routes, block_x());
  for (uint32_t slot = lane_index(); slot < args.top_k; slot += kWarpSize) {
    store(routes + slot, static_cast<float>(chosen(slot)));
    store(routes + args.top_k + slot,
          score(chosen(slot)) / total * load(args.factors + chosen(slot)));
  }
}

// One warp takes a row. Shared memory has the chosen experts by number, then by logit, then the
// groups, and then each expert's logit and its key. In that order, a read that ptxas widens past
// the second list meets no write.
ISOLINE_DEVICE void route(const RouterArgs& args) {
  const uint32_t row = block_x();
  if (row >= load(&args.rows->count)) return;
  const uint32_t groups_at = 8 * args.top_k;
  const uint32_t logits_at = groups_at + 8 * args.groups;
  const uint32_t keys_at = logits_at + 4 * args.experts;
  // Calls use(expert, read(expert)) for a lane's experts. It reads several before it uses any.
  const auto for_each_own = [&](const auto& read, const auto& use) {
    constexpr uint32_t kBatch = 8;
    ISOLINE_NO_UNROLL
    for (uint32_t first = lane_index(); first < args.experts; first += kBatch * kWarpSize) {
      decltype(read(0)) batch[kBatch] = {};
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kBatch; ++i) {
        if (first + i * kWarpSize < args.experts) batch[i] = read(first + i * kWarpSize);
      }
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kBatch; ++i) {
        if (first + i * kWarpSize < args.experts) use(first + i * kWarpSize, batch[i]);
      }
    }
  };
  const auto read_key = [&](uint32_t expert) {
    return load_shared<uint32_t>(keys_at + 4 * expert);
  };
  const float* logits = floats_of(args.logits, row);
  for_each_own(
      [&](uint32_t expert) { return Floats2{load(logits + expert), load(args.biases + expert)}; },
      [&](uint32_t expert, Floats2 own) {
        store_shared(logits_at + 4 * expert, own[0]);
        store_shared(keys_at + 4 * expert, larger(key_of(own[0] + own[1]), 1U));
      });
  if (args.top_groups < args.groups) {
    barrier_among(kWarpSize);
    choose_groups(args, groups_at, [&](uint32_t expert) { return float_of_key(read_key(expert)); });
    for (uint32_t expert = lane_index(); expert < args.experts; expert += kWarpSize) {
      const uint32_t group = expert * args.groups / args.experts;
      if (load_shared<uint32_t>(groups_at + 4 * (args.groups + group)) != 0) continue;
      store_shared(keys_at + 4 * expert, key_of(-kInfinity));
    }
  }
  // An expert that has been chosen has a key of zero.
  float max = 0;
  ISOLINE_NO_UNROLL
  for (uint32_t slot = 0; slot < args.top_k; ++slot) {
    uint32_t own_key = 0;
    uint32_t own = 0;
    for_each_own(read_key, [&](uint32_t expert, uint32_t key) {
      own = key > own_key ? expert : own;
      own_key = larger(own_key, key);
    });
    const uint32_t key = largest_in_warp(own_key);
    const uint32_t expert = ~largest_in_warp(own_key == key ? ~own : 0);
    if (slot == 0) max = float_of_key(key);
    if (lane_index() == expert % kWarpSize) {
      store_shared(4 * (args.top_k + slot), expert);
      store_shared(keys_at + 4 * expert, 0U);
    }
  }
  barrier_among(kWarpSize);
  for (uint32_t slot = lane_index(); slot < args.top_k; slot += kWarpSize) {
    const auto expert = load_shared<uint32_t>(4 * (args.top_k + slot));
    uint32_t place = 0;
    for (uint32_t i = 0; i < args.top_k; ++i)
      place += load_shared<uint32_t>(4 * (args.top_k + i)) < expert ? 1 : 0;
    store_shared(4 * place, expert);
  }
  barrier_among(kWarpSize);
  store_routes(args, logits_at, max);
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

}  // namespace isoline::backends::cuda::kernels
