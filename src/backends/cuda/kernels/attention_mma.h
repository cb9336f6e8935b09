#pragma once

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/gemm_pipeline.h"
#include "backends/cuda/kernels/wgmma.h"

// Paged flash attention on the tensor cores. A warp has 16 rows, and goes through a segment with an
// online softmax, a cache block at a time. Hidden keys get a weight of exactly zero, so a row's
// bits do not depend on which other rows share its tile.
namespace isoline::backends::cuda::kernels {

// Heads are padded with zeros to kSize. With wgmma, the block's warps multiply as one.
template <DType kType, uint32_t kSize, bool kUsesWgmma>
class FlashAttention {
 public:
  ISOLINE_DEVICE explicit FlashAttention(const AttentionTask& task)
      : task_(task), key_scale_(load(task.args.key_scales + task.kv_head)) {}

  // Each block's values are fetched while its scores are computed, and the next keys during its
  // sums.
  ISOLINE_DEVICE void run() {
    const bool has_rows = warp_index() * 16 < task_.tile.rows;
    const uint32_t warp_end = has_rows ? task_.last_visible(warp_index() * 16 + 15) + 1 : 0;
    const std::byte* block = task_.key_at(task_.first_key);
    ISOLINE_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      const uint32_t last = task_.last_visible(row_of_half(half));
      store_shared(total_at(half), Softmax());
      store_shared(visible_at(half), Words2{last, last - task_.first_visible(row_of_half(half))});
    }
    if (!task_.args.prepares_heads) fetch_queries();
    fetch_block<kSize>(kKeysAt, block, task_.first_key, 0);
    ISOLINE_NO_UNROLL
    for (uint32_t first = task_.first_key; first < task_.end_key; first += kCacheBlockTokens) {
      const uint32_t next = first + kCacheBlockTokens;
      wait_for_all_copies();
      fetch_block<kColumns>(kValuesAt, block + task_.values_offset(), first, first_column());
      if (next < task_.end_key) block = task_.key_at(next);
      Scores scores = {};
      Weights weights = {};
      if constexpr (kUsesWgmma) score_keys_by_wgmma(scores);
      if (!kUsesWgmma && first < warp_end) score_keys(scores);
      if (first < warp_end) weigh_keys(first, scores, weights);

      wait_for_all_copies();
      if (next < task_.end_key) fetch_block<kSize>(kKeysAt, block, next, 0);
      if constexpr (kUsesWgmma) add_values_by_wgmma(weights);
      if (!kUsesWgmma && first < warp_end) add_values(weights);
      if (has_rows && (next % kSegmentKeys == 0 || next >= task_.end_key)) end_segment();
    }

    write_results();
  }

  // The tile is a whole chunk. Its queries go straight to shared memory, and each new key and value
  // is cached by the one block that reads it.
  ISOLINE_DEVICE static void prepare_own_heads(const AttentionTask& task) {
    const uint32_t rows = task.tile.rows;
    const uint32_t count = rows + 2 * (rows / task.args.group);
    ISOLINE_NO_UNROLL
    for (uint32_t first = 0; first < count; first += kMmaAttentionThreads / kSumLanes) {
      const uint32_t own = first + thread_index() / kSumLanes;
      const uint32_t i = smaller(own, count - 1);
      const bool is_query = i < rows;
      const uint32_t offset = is_query ? task.offset_in_chunk(i) : (i - rows) / 2;
      const uint32_t position = task.tile.chunk_position + offset;
      const bool is_cached = own < count && position >= task.first_key && position < task.end_key;
      const Head head(task.args.heads, task.tile.chunk_token + offset,
                      is_query ? 0 : 1 + (i - rows) % 2, is_query ? task.head_of(i) : task.kv_head);
      head.for_each_pair(kSize, [&](uint32_t column, Floats2 pair) {
        if (is_query) {
          store_shared(piece_at(i, column / 8) + column % 8 * 2, pack<kType>(pair[0], pair[1]));
        } else if (is_cached && column < task.args.padded_size) {
          head.store(column, pair);
        }
      });
    }
    barrier();
  }

 private:
  static constexpr uint32_t kColumns = value_columns_of(kSize);
  static constexpr uint32_t kOctets = kColumns / 8;
  // Queries, keys and values are all 64 swizzled rows, in slabs of 64 columns.
  static constexpr uint32_t kSlabBytes = kCacheBlockTokens * kRowBytes;
  static constexpr uint32_t kKeysAt = kSize / 64 * kSlabBytes;
  static constexpr uint32_t kValuesAt = 2 * kKeysAt;
  static constexpr uint32_t kKeyOctets = kCacheBlockTokens / 8;
  static_assert(kMmaAttentionRows == kCacheBlockTokens);

  using Scores = Floats4[kKeyOctets];
  using Weights = Words4[kCacheBlockTokens / 16];  // A fragments.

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
  // The last key that the row sees, and how many it sees before that one.
  ISOLINE_DEVICE static uint32_t visible_at(uint32_t half) { return total_at(2 + half); }
  ISOLINE_DEVICE static uint32_t piece_at(uint32_t row, uint32_t piece) {
    return piece / 8 * kSlabBytes + swizzled(row, piece % 8);
  }

  ISOLINE_DEVICE static void wait_for_all_copies() {
    wait_for_copies<0>();
    if constexpr (kUsesWgmma) fence_async_proxy();
    barrier();
  }

  ISOLINE_DEVICE void fetch_queries() const {
    constexpr uint32_t kPieces = kSize / 8;
    const uint32_t rows = ceil_div(task_.tile.rows, 16) * 16;
    ISOLINE_NO_UNROLL
    for (uint32_t i = thread_index(); i < rows * kPieces; i += kMmaAttentionThreads) {
      const uint32_t row = i / kPieces;
      const uint32_t piece = i % kPieces;
      const bool exists = row < task_.tile.rows && piece * 8 < task_.args.padded_size;
      copy_async(piece_at(row, piece), task_.query_of(row) + piece * 16, exists ? 16 : 0);
    }
  }

  // Tokens that have not been written are read as zeros: zero times a stale NaN is not zero.
  template <uint32_t kCount>
  ISOLINE_DEVICE void fetch_block(uint32_t to, const std::byte* rows, uint32_t first_key,
                                  uint32_t from_column) const {
    constexpr uint32_t kPieces = kCount / 8;
    constexpr uint32_t kRowsAtOnce = kMmaAttentionThreads / kPieces;
    const CacheLayer& cache = task_.args.cache;
    const uint32_t piece = thread_index() % kPieces;
    const uint32_t column = from_column + piece * 8;
    const uint32_t tokens = column < task_.args.padded_size ? task_.end_key - first_key : 0;
    if (is_float8(cache.type)) {
      ISOLINE_UNROLL_BY_4
      for (uint32_t first = 0; first < kCacheBlockTokens; first += kRowsAtOnce) {
        const uint32_t row = first + thread_index() / kPieces;
        const auto codes =
            row < tokens ? load_as<Words2>(rows + row * cache.row_bytes + column) : Words2{};
        store_shared(to + piece_at(row, piece), widen_float8(codes, cache.type == DType::kE4m3));
      }
      return commit_copies();
    }
    ISOLINE_UNROLL_BY_4
    for (uint32_t first = 0; first < kCacheBlockTokens; first += kRowsAtOnce) {
      const uint32_t row = first + thread_index() / kPieces;
      copy_async(to + piece_at(row, piece), rows + (row * cache.row_bytes + 2 * column),
                 row < tokens ? 16 : 0);
    }
    commit_copies();
  }

  ISOLINE_DEVICE static Words4 widen_float8(Words2 codes, bool is_e4m3) {
    const auto value = [&](uint32_t i) {
      const uint32_t code = codes[i / 4] >> (i % 4 * 8);
      return is_e4m3 ? widen(DType::kE4m3, code) : widen(DType::kE5m2, code);
    };
    return {pack<kType>(value(0), value(1)), pack<kType>(value(2), value(3)),
            pack<kType>(value(4), value(5)), pack<kType>(value(6), value(7))};
  }

  ISOLINE_DEVICE static void score_keys_by_wgmma(Scores& scores) {
    const auto issue = [&] {
      ISOLINE_UNROLL
      for (uint32_t step = 0; step < kSize / 16; ++step) {
        const uint64_t queries = advanced(descriptor_of(0), step / 4 * kSlabBytes + step % 4 * 32);
        wgmma<kType>(scores, queries, advanced(queries, kKeysAt));
      }
    };
    complete_wgmmas(issue, scores);
  }

  ISOLINE_DEVICE static void score_keys(Scores& scores) {
    ISOLINE_UNROLL
    for (uint32_t piece = 0; piece < kSize / 8; piece += 4) {
      const uint32_t slab = piece / 8 * kSlabBytes;
      const uint32_t queries = slab + warp_index() * 16 * kRowBytes;
      const Words4 first = load_a_fragment(queries, piece % 8);
      const Words4 second = load_a_fragment(queries, piece % 8 + 2);
      ISOLINE_UNROLL
      for (uint32_t octet = 0; octet < kKeyOctets; ++octet) {
        const Words4 keys = load_b_fragments(kKeysAt + slab + octet * 8 * kRowBytes, piece % 8);
        mma<kType>(scores[octet], first, keys[0], keys[1]);
        mma<kType>(scores[octet], second, keys[2], keys[3]);
      }
    }
  }

  // Also rescales the segment's sums to the new maximum.
  ISOLINE_DEVICE void weigh_keys(uint32_t first_key, Scores& scores, Weights& weights) {
    ISOLINE_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      const auto visible = load_shared<Words2>(visible_at(half));
      const uint32_t distance = visible[0] - (first_key + lane_index() % 4 * 2);
      float max = max_[half];
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 2 * kKeyOctets; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        // The distance to a later key wraps around, past any window.
        if (distance - (i / 2 * 8 + i % 2) > visible[1]) score = -kInfinity;
        max = fmaxf(score, max);
      }
      max = largest_of_lanes(4, max);
      const float base = max == -kInfinity ? 0 : max;
      const float rescale = exp_of((max_[half] - base) * key_scale_);
      max_[half] = max;
      sum_[half] *= rescale;
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 2 * kOctets; ++i) sums_[i / 2][2 * half + i % 2] *= rescale;
      ISOLINE_UNROLL
      for (uint32_t octet = 0; octet < kKeyOctets; ++octet) {
        const float even = exp_of((scores[octet][2 * half] - base) * key_scale_);
        const float odd = exp_of((scores[octet][2 * half + 1] - base) * key_scale_);
        sum_[half] += even + odd;
        weights[octet / 2][octet % 2 * 2 + half] = pack<kType>(even, odd);
      }
    }
  }

  ISOLINE_DEVICE void add_values_by_wgmma(Weights& weights) {
    const auto issue = [&] {
      ISOLINE_UNROLL
      for (uint32_t step = 0; step < kCacheBlockTokens / 16; ++step) {
        wgmma<kType, true>(sums_, weights[step],
                           advanced(descriptor_of(kValuesAt, kSlabBytes), step * 16 * kRowBytes));
      }
    };
    complete_wgmmas(issue, sums_, weights);
  }

  ISOLINE_DEVICE void add_values(const Weights& weights) {
    ISOLINE_UNROLL
    for (uint32_t step = 0; step < kCacheBlockTokens / 16; ++step) {
      ISOLINE_UNROLL
      for (uint32_t octet = 0; octet < kOctets; octet += 2) {
        const Words4 values = load_matrices_transposed(
            kValuesAt + piece_at(step * 16 + lane_index() % 16, octet + lane_index() / 16));
        mma<kType>(sums_[octet], weights[step], values[0], values[1]);
        mma<kType>(sums_[octet + 1], weights[step], values[2], values[3]);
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
        task.write(row, column, upper, odd != 0 ? other : own);
        task.write(row + 1, column, lower, odd != 0 ? own : other);
      }
    }
  }

  ISOLINE_DEVICE void end_segment() {
    ISOLINE_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      auto total = load_shared<Softmax>(total_at(half));
      const SoftmaxMerge merge(total, {max_[half] * key_scale_, sum_of_lanes(4, sum_[half])});
      store_shared(total_at(half), total);
      max_[half] = -kInfinity;
      sum_[half] = 0;
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 2 * kOctets; ++i) {
        const uint32_t e = 2 * half + i % 2;
        totals_[i / 2][e] = merge(totals_[i / 2][e], sums_[i / 2][e]);
        sums_[i / 2][e] = 0;
      }
    }
  }

  const AttentionTask& task_;
  float key_scale_;
  // A thread has two rows, one in each half of the warp's.
  float max_[2] = {-kInfinity, -kInfinity};  // Of the segment so far, as are the sums.
  float sum_[2] = {};
  Floats4 sums_[kOctets] = {};
  Floats4 totals_[kOctets] = {};  // Of the earlier segments.
};

// In a small step, the keys and values come into L2 while the kernel before this one still runs.
ISOLINE_DEVICE void prefetch_segment(const AttentionTask& task) {
  const uint32_t end = smaller(task.end_key, task.first_key + kSegmentKeys);
  const uint32_t first = task.first_key + warp_index() * kCacheBlockTokens;
  if (first >= end) return;
  const std::byte* block = task.key_at(first);
  for (uint32_t at = 128 * lane_index(); at < 2 * task.values_offset(); at += 128 * kWarpSize) {
    prefetch(block + at);
  }
}

template <DType kType, uint32_t kSize, bool kUsesWgmma>
ISOLINE_DEVICE void attend_by_mma(const AttentionArgs& args) {
  constexpr uint32_t kBlocksPerHead = kSize / value_columns_of(kSize);
  if (args.prepares_heads) {
    for_each_task(args, kBlocksPerHead, [](const AttentionTask& task) { prefetch_segment(task); });
  }
  wait_for_earlier_kernels();
  attend_to_all(args, kBlocksPerHead, [](const AttentionTask& task) {
    using Attention = FlashAttention<kType, kSize, kUsesWgmma>;
    if (kBlocksPerHead == 1 && task.args.prepares_heads) Attention::prepare_own_heads(task);
    Attention(task.reloaded()).run();
  });
}

}  // namespace isoline::backends::cuda::kernels
