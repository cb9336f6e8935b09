#pragma once

#include "backends/cuda/kernels/attention_mma.h"

namespace isoline::backends::cuda::kernels {

inline constexpr uint32_t kSlabBytes = kCacheBlockTokens * kRowBytes;

// A warp's 16 rows of paged flash attention, apart from its matmuls. What its kThreads threads have
// no registers for is at kStashAt.
template <DType kType, uint32_t kSize, uint32_t kThreads, uint32_t kStashAt>
class PrefillRows {
 public:
  static constexpr uint32_t kColumns = value_columns_of(kSize);
  static constexpr uint32_t kOctets = kColumns / 8;

  ISOLINE_DEVICE explicit PrefillRows(const AttentionTask& task)
      : task_(task), key_scale_(load(task.args.key_scales + task.kv_head)) {
    ISOLINE_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      store_shared(total_at(half), Softmax());
      store_shared(visible_at(half), VisibleKeys::of(task_, row_of_half(half)));
    }
    store_shared(common_at(), CommonKeys(task));
  }

  ISOLINE_DEVICE static CommonKeys common_keys() { return load_shared<CommonKeys>(common_at()); }
  ISOLINE_DEVICE static uint32_t first_column() {
    return block_x() % (kSize / kColumns) * kColumns;
  }

  ISOLINE_DEVICE void mask(uint32_t first_key, Scores& scores) const {
    if (common_keys().cover(first_key)) return;
    for_each_half([&](uint32_t half) {
      OnlineSoftmax::mask(scores, half, first_key, load_shared<VisibleKeys>(visible_at(half)));
    });
  }

  // What leaves `sums` alone is apart from what does not, so that a matmul can still be adding to
  // them meanwhile. `weigh` is followed by `prepare_to_add`, and `end_segment` by `add_segment`.
  ISOLINE_DEVICE void weigh(Scores& scores) {
    Floats2 max{OnlineSoftmax::largest_in_lane(scores, 0),
                OnlineSoftmax::largest_in_lane(scores, 1)};
    const bool moves[] = {softmax_[0].moves_base(max[0], key_scale_),
                          softmax_[1].moves_base(max[1], key_scale_)};
    rescales_ = any_in_warp(moves[0] || moves[1]);
    if (rescales_) {
      max = {OnlineSoftmax::largest_in_row(max[0]), OnlineSoftmax::largest_in_row(max[1])};
      Floats2 factors{kNoFactor, kNoFactor};
      for_each_half([&](uint32_t half) {
        softmax_[half].meet(max[half], key_scale_, [&](float factor) { factors[half] = factor; });
      });
      store_shared(factors_at(), factors);
    }
    for_each_half([&](uint32_t half) {
      softmax_[half].add(softmax_[half].template weigh<kType>(scores, half, key_scale_));
    });
  }

  ISOLINE_DEVICE void prepare_to_add(const Scores& weighed, KeyWeights& weights) {
    pack_weights<kType>(weighed, weights);
    if (!rescales_) return;
    const auto factors = load_shared<Floats2>(factors_at());
    for_each_half([&](uint32_t half) {
      if (factors[half] == kNoFactor) return;
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 2 * kOctets; ++i) sums[i / 2][2 * half + i % 2] *= factors[half];
    });
  }

  ISOLINE_DEVICE void end_segment() {
    Softmax totals[] = {load_shared<Softmax>(total_at(0)), load_shared<Softmax>(total_at(1))};
    const Softmax parts[] = {softmax_[0].of_segment(key_scale_),
                             softmax_[1].of_segment(key_scale_)};
    for_each_half([&](uint32_t half) {
      store_shared(merge_at(half), SoftmaxMerge(totals[half], parts[half]));
      store_shared(total_at(half), totals[half]);
      softmax_[half] = {};
    });
  }

  ISOLINE_DEVICE void add_segment() {
    for_each_half([&](uint32_t half) {
      const auto merge = load_shared<SoftmaxMerge>(merge_at(half));
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 2 * kOctets; ++i) {
        const uint32_t e = 2 * half + i % 2;
        totals_[i / 2][e] = merge(totals_[i / 2][e], sums[i / 2][e]);
        sums[i / 2][e] = 0;
      }
    });
  }

  // The lanes of neighbouring rows trade octets, so that each store fills whole sectors.
  ISOLINE_DEVICE void write_results() const {
    const AttentionTask task = task_.reloaded();
    const uint32_t odd = lane_index() / 4 % 2;
    ISOLINE_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      const uint32_t row = row_of_half(half) - odd;
      const auto own = load_shared<Softmax>(total_at(half));
      const Softmax other{shuffle_xor(own.max, 4), shuffle_xor(own.sum, 4)};
      const ResultRow results[] = {task.result_of(row, odd != 0 ? other : own),
                                   task.result_of(row + 1, odd != 0 ? own : other)};
      ISOLINE_UNROLL
      for (uint32_t octet = 0; octet < kOctets; octet += 2) {
        Floats2 upper;
        Floats2 lower;
        ISOLINE_UNROLL
        for (uint32_t e = 0; e < 2; ++e) {
          const float left = totals_[octet][2 * half + e];
          const float right = totals_[octet + 1][2 * half + e];
          const float traded = shuffle_xor(odd != 0 ? left : right, 4);
          upper[e] = odd != 0 ? traded : left;
          lower[e] = odd != 0 ? right : traded;
        }
        const uint32_t column = first_column() + (octet + odd) * 8 + lane_index() % 4 * 2;
        if (column >= task.args.head_size) continue;
        if (row < task.tile.rows) results[0].write(column, upper);
        if (row + 1 < task.tile.rows) results[1].write(column, lower);
      }
    }
  }

  Floats4 sums[kOctets] = {};  // Of the segment so far.

 private:
  static constexpr float kNoFactor = -1;

  template <typename Use>
  ISOLINE_DEVICE static void for_each_half(Use use) {
    use(0);
    use(1);
  }
  ISOLINE_DEVICE static uint32_t row_of_half(uint32_t half) {
    return warp_index() * 16 + half * 8 + lane_index() / 4;
  }
  // The softmax of the earlier segments.
  ISOLINE_DEVICE static uint32_t total_at(uint32_t half) {
    return kStashAt + 8 * (half * kThreads + thread_index());
  }
  ISOLINE_DEVICE static uint32_t visible_at(uint32_t half) { return total_at(2 + half); }
  ISOLINE_DEVICE static uint32_t merge_at(uint32_t half) { return total_at(4 + half); }
  // That the sums are still to be rescaled by.
  ISOLINE_DEVICE static uint32_t factors_at() { return total_at(6); }
  ISOLINE_DEVICE static uint32_t common_at() { return total_at(7); }

  const AttentionTask& task_;
  bool rescales_ = false;  // Any of the warp's rows.
  float key_scale_;
  OnlineSoftmax softmax_[2];
  Floats4 totals_[kOctets] = {};  // Of the earlier segments.
};

// With mma.sync, all warps go through the cache blocks together. A block's values, and then the
// next keys, are fetched as soon as their place is free.
template <DType kType, uint32_t kSize>
ISOLINE_DEVICE void attend_by_mma(const AttentionTask& task) {
  constexpr uint32_t kColumns = value_columns_of(kSize);
  constexpr uint32_t kKeysAt = kSize / 64 * kSlabBytes;
  constexpr uint32_t kValuesAt = 2 * kKeysAt;
  constexpr uint32_t kThreads = kMmaAttentionThreads;
  static_assert(kMmaAttentionRows == kCacheBlockTokens);
  const auto fetch_keys = [&](const std::byte* block, uint32_t first) {
    fetch_cache_block<kType, kSize, kSize, kThreads>(task.args, kKeysAt, block,
                                                     task.end_key - first, 0);
  };
  const std::byte* block = task.key_at(task.first_key);
  PrefillRows<kType, kSize, kThreads, kValuesAt + kColumns / 64 * kSlabBytes> rows(task);
  fetch_queries<kMmaAttentionRows, kSize>(task, 0);
  fetch_keys(block, task.first_key);
  ISOLINE_NO_UNROLL
  for (uint32_t first = task.first_key; first < task.end_key; first += kCacheBlockTokens) {
    const uint32_t next = first + kCacheBlockTokens;
    const bool is_last = next >= task.end_key;
    const std::byte* values = block + task.values_offset();
    if (!is_last) block = task.key_at(next);
    wait_for_copies<0>();
    barrier();
    fetch_cache_block<kType, kSize, kColumns, kThreads>(task.args, kValuesAt, values,
                                                        task.end_key - first, rows.first_column());
    Scores scores = {};
    ISOLINE_NO_UNROLL
    for (uint32_t at = 0; at < kKeysAt; at += kSlabBytes) {
      score_keys<kType, 64, kMmaAttentionRows>(at + warp_index() * 16 * kRowBytes, kKeysAt + at,
                                               scores);
    }
    barrier();
    is_last ? commit_copies() : fetch_keys(block, next);
    KeyWeights weights;
    rows.mask(first, scores);
    rows.weigh(scores);
    rows.prepare_to_add(scores, weights);
    wait_for_copies<1>();
    barrier();
    add_values<kType>(weights, kValuesAt, 0, rows.sums);
    if (next % kSegmentKeys != 0 && !is_last) continue;
    rows.end_segment();
    rows.add_segment();
  }
  rows.write_results();
}

template <DType kType, uint32_t kSize>
ISOLINE_DEVICE void attend_in_prefill(const AttentionArgs& args) {
  constexpr uint32_t kParts = kSize / value_columns_of(kSize);
  for_each_task(
      args, 2 * kParts, [](const AttentionTask& task) { attend_by_mma<kType, kSize>(task); },
      block_x() / kParts % 2);
}

}  // namespace isoline::backends::cuda::kernels
