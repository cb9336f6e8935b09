#pragma once

#include "backends/cuda/kernels/attention_mma.h"

namespace isoline::backends::cuda::kernels {

// Attention of up to 16 rows to one segment, with all of its cache blocks in flight at once. Each
// warp fetches and scores one block, and then sums a quarter of the columns over all four.
template <DType kType, uint32_t kSize>
class DecodeAttention {
 public:
  ISOLINE_DEVICE explicit DecodeAttention(const AttentionTask& task)
      : task_(task),
        key_scale_(load(task.args.key_scales + task.kv_head)),
        first_key_(task.first_key + warp_index() * kCacheBlockTokens),
        block_(has_block() ? task.key_at(first_key_) : nullptr),
        halves_(task.tile.rows > 8 ? 2 : 1),
        needs_mask_(!CommonKeys(task).cover(first_key_)) {}

  ISOLINE_DEVICE void run() const {
    Scores scores = {};
    barrier();  // Shared memory may still be in use for another tile.
    prefetch_rest();
    score(scores);
    fetch(task_.values_offset(), 0);
    weigh(scores);
    ISOLINE_NO_UNROLL
    for (uint32_t column = 0; column < kSize; column += kColumns) {
      if (column > 0) {
        barrier();
        fetch(task_.values_offset(), column);
      }
      wait_for_copies<0>();
      barrier();
      sum_values(column);
    }
  }

 private:
  static constexpr uint32_t kRows = kDecodeAttentionRows;
  static constexpr uint32_t kWarps = kMmaAttentionThreads / kWarpSize;
  static constexpr uint32_t kColumns = value_columns_of(kSize);  // Fetched at a time.
  static constexpr uint32_t kOctets = kColumns / 8 / kWarps;
  static constexpr uint32_t kBlockBytes = 2 * kCacheBlockTokens * kColumns;
  // The weights take the place of the queries, as a block's values take that of its keys.
  static constexpr uint32_t kQueriesAt = kWarps * kBlockBytes;
  static constexpr uint32_t kSumsAt = kQueriesAt + 2 * kRows * kSegmentKeys;
  static constexpr uint32_t kMaximaAt = kSumsAt + 8 * kMmaAttentionThreads;
  static_assert(kWarps * kCacheBlockTokens == kSegmentKeys && kSize <= kSegmentKeys);
  static_assert(kMaximaAt + 4 * kWarps * kRows == decode_attention_shared_bytes(kSize));

  ISOLINE_DEVICE static uint32_t weights_at(uint32_t block, uint32_t step) {
    return kQueriesAt + 16 * ((block * 4 + step) * kWarpSize + lane_index());
  }
  // These two have a float for each half.
  ISOLINE_DEVICE static uint32_t sums_at(uint32_t block) {
    return kSumsAt + 8 * (block * kWarpSize + lane_index());
  }
  ISOLINE_DEVICE static uint32_t maxima_at(uint32_t block) {
    return kMaximaAt + 8 * (block * 8 + lane_index() / 4);
  }

  ISOLINE_DEVICE bool has_block() const { return first_key_ < task_.end_key; }

  ISOLINE_DEVICE void fetch(uint32_t offset, uint32_t column) const {
    if (!has_block()) return commit_copies();
    fetch_cache_block<kType, kSize, kColumns, kWarpSize>(task_.args, warp_index() * kBlockBytes,
                                                         block_ + offset,
                                                         task_.end_key - first_key_, column);
  }

  // What has no room in shared memory yet comes into L2 meanwhile.
  ISOLINE_DEVICE void prefetch_rest() const {
    if (!has_block() || !is_elected()) return;
    const uint32_t tokens = smaller(task_.end_key - first_key_, +kCacheBlockTokens);
    const uint32_t bytes = tokens * task_.args.cache.row_bytes;
    if (kSize > kColumns || !task_.args.prepares_heads) prefetch_once(block_, bytes);
    prefetch_once(block_ + task_.values_offset(), bytes);
  }

  // Those of earlier steps, which need no wait. Keys that are not there are hidden, whatever shared
  // memory has in their place.
  ISOLINE_DEVICE void fetch_old_keys() const {
    const uint32_t end = smaller(task_.end_key, task_.tile.chunk_position);
    if (first_key_ >= end) return;
    for_each_piece<kSize, kColumns, kWarpSize>(
        warp_index() * kBlockBytes, block_,
        [&](uint32_t to, const std::byte* from, uint32_t token) {
          if (token < end - first_key_) copy_async_settled(to, from, 16);
        });
  }

  // The tile is a whole chunk. Its queries and new keys go straight to shared memory, and each new
  // key and value is cached by the one block that reads it.
  ISOLINE_DEVICE void prepare_heads() const {
    const uint32_t rows = task_.tile.rows;
    const bool has_new_keys = task_.end_key > task_.tile.chunk_position;
    const uint32_t count = rows + (has_new_keys ? 2 * (task_.offset_in_chunk(rows - 1) + 1) : 0);
    ISOLINE_NO_UNROLL
    for (uint32_t first = 0; first + 2 * warp_index() < count; first += 2 * kWarps) {
      const uint32_t own = first + thread_index() / kSumLanes;
      const uint32_t i = smaller(own, count - 1);
      const uint32_t which = i < rows ? 0 : 1 + (i - rows) % 2;
      const uint32_t offset = which == 0 ? task_.offset_in_chunk(i) : (i - rows) / 2;
      const uint32_t key = task_.tile.chunk_position + offset - task_.first_key;
      const bool is_cached = own < count && which > 0 && key < task_.end_key - task_.first_key;
      const Head head(task_.args.heads, task_.tile.chunk_token + offset, which,
                      which == 0 ? task_.head_of(i) : task_.kv_head);
      head.for_each_quad<kSize>([&](uint32_t column, Floats4 y) {
        const Words2 pairs{pack<kType>(y[0], y[1]), pack<kType>(y[2], y[3])};
        const uint32_t at =
            which == 0 ? kQueriesAt + piece_at<kRows>(i, column / 8)
                       : key / kCacheBlockTokens * kBlockBytes +
                             piece_at<kCacheBlockTokens>(key % kCacheBlockTokens, column / 8);
        if (which == 0 ? own < count : which == 1 && is_cached && column < kColumns) {
          store_shared(at + column % 8 * 2, pairs);
        }
        if (is_cached) store_as(head.destination() + 2 * column, pairs);
      });
    }
    wait_for_earlier_kernels();
  }

  ISOLINE_DEVICE void score(Scores& scores) const {
    const bool prepares_heads = task_.args.prepares_heads;
    if (prepares_heads) {
      fetch_old_keys();
      prepare_heads();
    } else {
      wait_for_earlier_kernels();
      fetch_queries<kRows, kSize>(task_, kQueriesAt);
    }
    ISOLINE_NO_UNROLL
    for (uint32_t column = 0; column < kSize; column += kColumns) {
      prepares_heads&& column == 0 ? commit_copies() : fetch(0, column);
      wait_for_copies<0>();
      barrier();
      if (!has_block()) continue;
      score_keys<kType, kColumns, kRows>(kQueriesAt + 2 * kRows * column,
                                         warp_index() * kBlockBytes, scores);
      warp_barrier();
    }
  }

  // A block's base depends on the blocks before it only through their largest scores.
  ISOLINE_DEVICE void weigh(Scores& scores) const {
    Floats2 maxima{OnlineSoftmax::kHidden, OnlineSoftmax::kHidden};
    ISOLINE_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      if (half >= halves_ || !has_block()) break;
      if (needs_mask_) {
        const auto visible = VisibleKeys::of(task_, half * 8 + lane_index() / 4);
        OnlineSoftmax::mask(scores, half, first_key_, visible);
      }
      maxima[half] = OnlineSoftmax::largest_in_row(OnlineSoftmax::largest_in_lane(scores, half));
    }
    if (lane_index() % 4 == 0) store_shared(maxima_at(warp_index()), maxima);
    barrier();
    if (!has_block()) return;
    Floats2 sums{};
    ISOLINE_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      if (half >= halves_) break;
      OnlineSoftmax softmax;
      ISOLINE_NO_UNROLL
      for (uint32_t block = 0; block <= warp_index(); ++block) {
        softmax.meet(load_shared<Floats2>(maxima_at(block))[half], key_scale_, [](float) {});
      }
      sums[half] = softmax.weigh<kType>(scores, half, key_scale_);
    }
    KeyWeights weights;
    pack_weights<kType>(scores, weights);
    store_shared(sums_at(warp_index()), sums);
    ISOLINE_UNROLL
    for (uint32_t step = 0; step < 4; ++step) {
      store_shared(weights_at(warp_index(), step), weights[step]);
    }
  }

  ISOLINE_DEVICE void sum_values(uint32_t first_column) const {
    const uint32_t blocks = ceil_div(task_.end_key - task_.first_key, kCacheBlockTokens);
    OnlineSoftmax softmax[2];
    Floats4 sums[kOctets] = {};
    ISOLINE_NO_UNROLL
    for (uint32_t block = 0; block < blocks; ++block) {
      const auto maxima = load_shared<Floats2>(maxima_at(block));
      const auto more = load_shared<Floats2>(sums_at(block));
      KeyWeights weights;
      ISOLINE_UNROLL
      for (uint32_t step = 0; step < 4; ++step) {
        weights[step] = load_shared<Words4>(weights_at(block, step));
      }
      ISOLINE_UNROLL
      for (uint32_t half = 0; half < 2; ++half) {
        softmax[half].meet(maxima[half], key_scale_, [&](float factor) {
          ISOLINE_UNROLL
          for (uint32_t i = 0; i < 2 * kOctets; ++i) sums[i / 2][2 * half + i % 2] *= factor;
        });
        softmax[half].add(more[half]);
      }
      add_values<kType>(weights, block * kBlockBytes, warp_index() * kOctets, sums);
    }
    ISOLINE_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      if (half >= halves_) break;
      const Softmax total = softmax[half].of_segment(key_scale_);
      const uint32_t column = first_column + warp_index() * kOctets * 8 + lane_index() % 4 * 2;
      task_.write<kOctets>(half * 8 + lane_index() / 4, column, total, [&](uint32_t octet) {
        return Floats2{sums[octet][2 * half], sums[octet][2 * half + 1]};
      });
    }
  }

  const AttentionTask& task_;
  float key_scale_;
  uint32_t first_key_;  // Of this warp's block.
  const std::byte* block_;
  uint32_t halves_;
  bool needs_mask_;
};

template <DType kType, uint32_t kSize>
ISOLINE_DEVICE void attend_in_decode(const AttentionArgs& args) {
  let_next_kernel_start();
  for_each_task(args, 1, [](const AttentionTask& task) {
    DecodeAttention<kType, kSize>(task).run();
    if (task.is_split()) end_split(task, 1);
  });
  wait_for_earlier_kernels();
}

}  // namespace isoline::backends::cuda::kernels
