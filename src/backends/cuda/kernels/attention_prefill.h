#pragma once

#include "backends/cuda/kernels/attention_mma.h"
#include "backends/cuda/kernels/wgmma.h"

namespace isoline::backends::cuda::kernels {

// Paged flash attention for many rows. Each warp has 16, and all go through the cache blocks
// together. With wgmma, the warps multiply as one.
template <DType kType, uint32_t kSize, bool kUsesWgmma>
class PrefillAttention {
 public:
  ISOLINE_DEVICE explicit PrefillAttention(const AttentionTask& task)
      : task_(task), key_scale_(load(task.args.key_scales + task.kv_head)) {}

  // A block's values, and then the next keys, are fetched as soon as their place is free.
  ISOLINE_DEVICE void run() {
    const std::byte* block = task_.key_at(task_.first_key);
    ISOLINE_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      store_shared(total_at(half), Softmax());
      store_shared(visible_at(half), VisibleKeys::of(task_, row_of_half(half)));
    }
    fetch_queries<kMmaAttentionRows, kSize>(task_, 0);
    fetch<kSize>(kKeysAt, block, task_.first_key, 0);
    ISOLINE_NO_UNROLL
    for (uint32_t first = task_.first_key; first < task_.end_key; first += kCacheBlockTokens) {
      const uint32_t next = first + kCacheBlockTokens;
      const bool is_last = next >= task_.end_key;
      const std::byte* values = block + task_.values_offset();
      if (!is_last) block = task_.key_at(next);
      wait_for_all_but<0>();
      fetch<kColumns>(kValuesAt, values, first, first_column());
      Scores scores = {};
      score(scores);
      barrier();
      is_last ? commit_copies() : fetch<kSize>(kKeysAt, block, next, 0);
      KeyWeights weights;
      weigh(first, scores, weights);
      wait_for_all_but<1>();
      add(weights);
      if (next % kSegmentKeys == 0 || is_last) end_segment();
    }
    write_results();
  }

 private:
  static constexpr uint32_t kColumns = value_columns_of(kSize);
  static constexpr uint32_t kOctets = kColumns / 8;
  static constexpr uint32_t kSlabBytes = kCacheBlockTokens * kRowBytes;
  static constexpr uint32_t kKeysAt = kSize / 64 * kSlabBytes;
  static constexpr uint32_t kValuesAt = 2 * kKeysAt;
  static_assert(kMmaAttentionRows == kCacheBlockTokens);

  ISOLINE_DEVICE static uint32_t first_column() {
    return block_x() % (kSize / kColumns) * kColumns;
  }
  ISOLINE_DEVICE static uint32_t row_of_half(uint32_t half) {
    return warp_index() * 16 + half * 8 + lane_index() / 4;
  }
  // The softmax of the earlier segments, for which there are no registers left.
  ISOLINE_DEVICE static uint32_t total_at(uint32_t half) {
    return kValuesAt + kColumns / 64 * kSlabBytes +
           8 * (half * kMmaAttentionThreads + thread_index());
  }
  ISOLINE_DEVICE static uint32_t visible_at(uint32_t half) { return total_at(2 + half); }

  template <uint32_t kPending>
  ISOLINE_DEVICE static void wait_for_all_but() {
    wait_for_copies<kPending>();
    if constexpr (kUsesWgmma) fence_async_proxy();
    barrier();
  }

  template <uint32_t kCount>
  ISOLINE_DEVICE void fetch(uint32_t to, const std::byte* rows, uint32_t first_key,
                            uint32_t column) const {
    fetch_cache_block<kType, kSize, kCount, kMmaAttentionThreads>(
        task_.args, to, rows, task_.end_key - first_key, column);
  }

  ISOLINE_DEVICE static void score(Scores& scores) {
    if constexpr (kUsesWgmma) {
      const auto issue = [&] {
        ISOLINE_UNROLL
        for (uint32_t step = 0; step < kSize / 16; ++step) {
          const uint64_t queries =
              advanced(descriptor_of(0), step / 4 * kSlabBytes + step % 4 * 32);
          wgmma<kType>(scores, queries, advanced(queries, kKeysAt));
        }
      };
      complete_wgmmas(issue, scores);
    } else {
      ISOLINE_NO_UNROLL
      for (uint32_t at = 0; at < kKeysAt; at += kSlabBytes) {
        score_keys<kType, 64, kMmaAttentionRows>(at + warp_index() * 16 * kRowBytes, kKeysAt + at,
                                                 scores);
      }
    }
  }

  ISOLINE_DEVICE void weigh(uint32_t first_key, Scores& scores, KeyWeights& weights) {
    Floats2 max;
    ISOLINE_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      const auto visible = load_shared<VisibleKeys>(visible_at(half));
      max[half] = OnlineSoftmax::mask(scores, half, first_key, visible);
    }
    ISOLINE_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      softmax_[half].meet(max[half], key_scale_, [&](float factor) {
        ISOLINE_UNROLL
        for (uint32_t i = 0; i < 2 * kOctets; ++i) sums_[i / 2][2 * half + i % 2] *= factor;
      });
    }
    ISOLINE_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      softmax_[half].add(softmax_[half].template weigh<kType>(scores, half, key_scale_, weights));
    }
  }

  ISOLINE_DEVICE void add(KeyWeights& weights) {
    if constexpr (kUsesWgmma) {
      const auto issue = [&] {
        ISOLINE_UNROLL
        for (uint32_t step = 0; step < kCacheBlockTokens / 16; ++step) {
          wgmma<kType, true>(sums_, weights[step],
                             advanced(descriptor_of(kValuesAt, kSlabBytes), step * 16 * kRowBytes));
        }
      };
      complete_wgmmas(issue, sums_, weights);
    } else {
      add_values<kType>(weights, kValuesAt, 0, sums_);
    }
  }

  ISOLINE_DEVICE void end_segment() {
    ISOLINE_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      auto total = load_shared<Softmax>(total_at(half));
      const SoftmaxMerge merge(total, softmax_[half].of_segment(key_scale_));
      store_shared(total_at(half), total);
      softmax_[half] = {};
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 2 * kOctets; ++i) {
        const uint32_t e = 2 * half + i % 2;
        totals_[i / 2][e] = merge(totals_[i / 2][e], sums_[i / 2][e]);
        sums_[i / 2][e] = 0;
      }
    }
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

  const AttentionTask& task_;
  float key_scale_;
  OnlineSoftmax softmax_[2];
  Floats4 sums_[kOctets] = {};    // Of the segment so far.
  Floats4 totals_[kOctets] = {};  // Of the earlier segments.
};

template <DType kType, uint32_t kSize, bool kUsesWgmma>
ISOLINE_DEVICE void attend_in_prefill(const AttentionArgs& args) {
  for_each_task(args, kSize / value_columns_of(kSize), [](const AttentionTask& task) {
    PrefillAttention<kType, kSize, kUsesWgmma>(task).run();
  });
}

}  // namespace isoline::backends::cuda::kernels
