#pragma once

#include "backends/cuda/kernels/rows.h"

// What both attention kernels share. As on the CPU, each segment of keys has a softmax of its own,
// and the segments are merged in order, whether one block takes them all or each has its own.
namespace isoline::backends::cuda::kernels {

// The denominator over some keys is sum * exp(max). No keys at all have a sum of zero.
struct alignas(8) Softmax {
  float max = 0;
  float sum = 0;
};

// Folds the softmax of more keys into a total, and then their weighted values likewise.
struct SoftmaxMerge {
  ISOLINE_DEVICE SoftmaxMerge(Softmax& total, Softmax part) {
    if (part.sum == 0) return;
    const float max = total.sum == 0 ? part.max : larger(part.max, total.max);
    kept = total.sum == 0 ? 0 : exp_of(total.max - max);
    added = exp_of(part.max - max);
    total = {max, (*this)(total.sum, part.sum)};
  }

  ISOLINE_DEVICE float operator()(float before, float more) const {
    return fmaf(more, added, before * kept);
  }

  float kept = 1;
  float added = 0;
};

// A QueryTile for one key head, with the keys that it reads.
struct AttentionTask {
  ISOLINE_DEVICE AttentionTask(const AttentionArgs& all, const QueryTile* at, uint32_t head)
      : args(all), source(at), tile(load(at)), kv_head(head) {
    first_key = first_visible(0) / kCacheBlockTokens * kCacheBlockTokens;
    end_key = position_of(tile.rows - 1) + 1;
    if (is_split()) {
      first_key = larger(first_key, tile.segment * kSegmentKeys);
      end_key = smaller(end_key, (tile.segment + 1) * kSegmentKeys);
    }
  }

  // Reading the tile again spares the registers that would hold it through a long loop.
  ISOLINE_DEVICE AttentionTask reloaded() const { return {args, source, kv_head}; }

  ISOLINE_DEVICE bool is_split() const { return tile.segment != kNoIndex; }
  // Rows beyond the tile count as its last.
  ISOLINE_DEVICE uint32_t offset_in_chunk(uint32_t row) const {
    return (tile.first_row + smaller(row, tile.rows - 1)) / args.group;
  }
  ISOLINE_DEVICE uint32_t token_of(uint32_t row) const {
    return tile.chunk_token + offset_in_chunk(row);
  }
  // That of the last key that the row sees.
  ISOLINE_DEVICE uint32_t position_of(uint32_t row) const {
    return args.is_causal ? tile.chunk_position + offset_in_chunk(row) : tile.last_position;
  }
  ISOLINE_DEVICE uint32_t first_visible(uint32_t row) const {
    const uint32_t end = position_of(row) + 1;
    return end - smaller(end, args.window);
  }
  ISOLINE_DEVICE uint32_t head_of(uint32_t row) const {
    return kv_head * args.group + (tile.first_row + row) % args.group;
  }
  ISOLINE_DEVICE const std::byte* query_of(uint32_t row) const {
    return row_of(args.queries, token_of(row)) +
           head_of(row) * args.padded_size * size_of(args.queries.type);
  }

  ISOLINE_DEVICE const std::byte* key_at(uint32_t position) const {
    const auto* tables = step_array<uint32_t>(args.step, &args.step->block_tables_at);
    const uint32_t block = load(tables + tile.block_table + position / kCacheBlockTokens);
    return key_row(args.cache, block, kv_head, position % kCacheBlockTokens);
  }
  ISOLINE_DEVICE uint32_t values_offset() const { return kCacheBlockTokens * args.cache.row_bytes; }

  ISOLINE_DEVICE float* partial_of(uint32_t segment, uint32_t row) const {
    const size_t index = size_t{tile.first_partial + segment * tile.rows + row} * args.kv_heads;
    return args.partials + (index + kv_head) * (args.padded_size + kPartialExtraFloats);
  }

  // Writes columns of a row: as they are if the tile is split, and else normalized.
  template <uint32_t kCount>
  ISOLINE_DEVICE void write(uint32_t row, uint32_t column, Vector<float, kCount> sums,
                            Softmax softmax) const {
    if (row >= tile.rows || column >= args.head_size) return;
    if (is_split()) {
      float* partial = partial_of(tile.segment, row);
      store_as(partial + column, sums);
      if (column == 0) store_as(partial + args.padded_size, softmax);
      return;
    }
    const float scale = load(args.value_scales + kv_head) / softmax.sum;
    column += head_of(row) * args.head_size;
    if constexpr (kCount == 1) {
      store_element(args.out, token_of(row), column, sums[0] * scale);
    } else {
      store_elements(args.out, token_of(row), column, Floats2{sums[0] * scale, sums[1] * scale});
    }
  }

  const AttentionArgs& args;
  const QueryTile* source;
  QueryTile tile;
  uint32_t kv_head;
  uint32_t first_key;  // At the start of a block.
  uint32_t end_key;
};

// Calls attend(task) for this block's share of the step's tiles. So many blocks share a key head.
template <uint32_t kBlocksPerHead = 1, typename Attend>
ISOLINE_DEVICE void for_each_task(const AttentionArgs& args, Attend attend) {
  const uint32_t count = load(&args.step->tiles);
  const auto* tiles = step_array<QueryTile>(args.step, &args.step->tiles_at);
  ISOLINE_NO_UNROLL
  for (uint32_t i = block_y(); i < count; i += grid_y()) {
    const AttentionTask task(args, tiles + i, block_x() / kBlocksPerHead);
    if (task.first_key < task.end_key) attend(task);
  }
}

// Ends split decoding. A block takes one query head, and a thread one column.
ISOLINE_DEVICE void merge_segments(const AttentionArgs& args) {
  const uint32_t count = load(&args.step->merges);
  const auto* tiles = step_array<QueryTile>(args.step, &args.step->merges_at);
  const uint32_t column = thread_index();
  if (column >= args.head_size) return;
  for (uint32_t i = block_y(); i < count; i += grid_y()) {
    const AttentionTask task(args, tiles + i, block_x() / args.group);
    for (uint32_t row = block_x() % args.group; row < task.tile.rows; row += args.group) {
      Softmax total;
      float sum = 0;
      ISOLINE_UNROLL_BY_4
      for (uint32_t segment = task.first_key / kSegmentKeys;
           segment < ceil_div(task.end_key, kSegmentKeys); ++segment) {
        const float* partial = task.partial_of(segment, row);
        const float more = load(partial + column);
        sum = SoftmaxMerge(total, load_as<Softmax>(partial + args.padded_size))(sum, more);
      }
      task.write<1>(row, column, {sum}, total);
    }
  }
}

}  // namespace isoline::backends::cuda::kernels
