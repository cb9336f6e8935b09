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
        halves_(task.tile.rows > 8 ? 2 : 1) {}

  ISOLINE_DEVICE void run() const {
    Scores scores = {};
    barrier();  // Shared memory may still be in use for another tile.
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

  // The keys and values come into L2 while the kernel before this one still runs.
  ISOLINE_DEVICE void prefetch_block() const {
    const uint32_t bytes = task_.values_offset() + kCacheBlockTokens * task_.args.cache.row_bytes;
    if (has_block() && lane_index() == 0) prefetch_once(block_, bytes);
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

  // The tile is a whole chunk. Its queries go straight to shared memory, and each new key and value
  // is cached by the one block that reads it.
  ISOLINE_DEVICE void prepare_heads() const {
    const uint32_t rows = task_.tile.rows;
    const uint32_t count = rows + 2 * (rows / task_.args.group);
    ISOLINE_NO_UNROLL
    for (uint32_t first = 0; first < count; first += kMmaAttentionThreads / kSumLanes) {
      const uint32_t own = first + thread_index() / kSumLanes;
      const uint32_t i = smaller(own, count - 1);
      const bool is_query = i < rows;
      const uint32_t offset = is_query ? task_.offset_in_chunk(i) : (i - rows) / 2;
      const uint32_t position = task_.tile.chunk_position + offset;
      const bool is_cached = own < count && position >= task_.first_key && position < task_.end_key;
      const Head head(task_.args.heads, task_.tile.chunk_token + offset,
                      is_query ? 0 : 1 + (i - rows) % 2,
                      is_query ? task_.head_of(i) : task_.kv_head);
      head.for_each_pair(kSize, [&](uint32_t column, Floats2 pair) {
        if (is_query) {
          store_shared(kQueriesAt + piece_at<kRows>(i, column / 8) + column % 8 * 2,
                       pack<kType>(pair[0], pair[1]));
        } else if (is_cached && column < task_.args.padded_size) {
          head.store(column, pair);
        }
      });
    }
  }

  ISOLINE_DEVICE void score(Scores& scores) const {
    const bool has_new_keys =
        task_.args.prepares_heads && first_key_ + kCacheBlockTokens > task_.tile.chunk_position;
    if (!task_.args.prepares_heads) fetch_queries<kRows, kSize>(task_, kQueriesAt);
    commit_copies();
    has_new_keys ? commit_copies() : fetch(0, 0);
    if (task_.args.prepares_heads) prepare_heads();
    wait_for_copies<1>();
    barrier();
    if (!has_block()) return;
    ISOLINE_NO_UNROLL
    for (uint32_t column = 0; column < kSize; column += kColumns) {
      if (column > 0 || has_new_keys) fetch(0, column);
      wait_for_copies<0>();
      warp_barrier();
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
      const auto visible = VisibleKeys::of(task_, half * 8 + lane_index() / 4);
      maxima[half] = OnlineSoftmax::mask(scores, half, first_key_, visible);
    }
    if (lane_index() % 4 == 0) store_shared(maxima_at(warp_index()), maxima);
    barrier();
    if (!has_block()) return;
    KeyWeights weights = {};
    Floats2 sums{};
    ISOLINE_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      if (half >= halves_) break;
      OnlineSoftmax softmax;
      ISOLINE_NO_UNROLL
      for (uint32_t block = 0; block <= warp_index(); ++block) {
        softmax.meet(load_shared<Floats2>(maxima_at(block))[half], key_scale_, [](float) {});
      }
      sums[half] = softmax.weigh<kType>(scores, half, key_scale_, weights);
    }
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
};

template <DType kType, uint32_t kSize>
ISOLINE_DEVICE void attend_in_decode(const AttentionArgs& args) {
  using Attention = DecodeAttention<kType, kSize>;
  if (args.prepares_heads) {
    for_each_task(args, 1, [](const AttentionTask& task) { Attention(task).prefetch_block(); });
  }
  wait_for_earlier_kernels();
  attend_to_all(args, 1, [](const AttentionTask& task) { Attention(task).run(); });
}

}  // namespace isoline::backends::cuda::kernels
