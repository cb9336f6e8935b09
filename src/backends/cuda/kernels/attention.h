#pragma once

#include "backends/cuda/kernels/heads.h"

// What the attention kernels share. As on the CPU, each segment of keys has a softmax of its own,
// and the segments are merged in order, whether one block takes them all or each has its own.
namespace isoline::backends::cuda::kernels {

// The denominator over some keys is sum * exp(max). No keys at all have a sum of zero.
struct alignas(8) Softmax {
  float max = 0;
  float sum = 0;
};

// Folds the softmax of more keys into a total, and then their weighted values likewise.
struct alignas(8) SoftmaxMerge {
  SoftmaxMerge() = default;
  ISOLINE_DEVICE SoftmaxMerge(Softmax& total, Softmax part) {
    const float max = total.sum == 0 ? part.max : larger(part.max, total.max);
    const float decays[] = {exp_of(total.max - max), exp_of(part.max - max)};
    kept = part.sum == 0 ? 1 : (total.sum == 0 ? 0 : decays[0]);
    added = part.sum == 0 ? 0 : decays[1];
    total = {part.sum == 0 ? total.max : max, (*this)(total.sum, part.sum)};
  }

  ISOLINE_DEVICE float operator()(float before, float more) const {
    return fmaf(more, added, before * kept);
  }

  ISOLINE_DEVICE SoftmaxMerge of_lane(uint32_t lane) const {
    SoftmaxMerge other = *this;
    other.kept = float_of(shuffle(bits_of(kept), lane));
    other.added = float_of(shuffle(bits_of(added), lane));
    return other;
  }

  float kept;
  float added;
};

// One row of the result.
struct ResultRow {
  template <uint32_t kCount>
  ISOLINE_DEVICE void write(uint32_t column, Vector<float, kCount> sums) const {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kCount; ++i) sums[i] = (sums[i] * kept + zero) * scale;
    if constexpr (kCount == 1) {
      store_element(out, 0, column, sums[0]);
    } else {
      store_elements(out, 0, column, sums);
    }
  }

  Rows out;
  float scale;
  // A sink is merged in as a key whose value is zero. These leave every float as it is.
  float kept = 1;
  float zero = -0.0F;
};

// A QueryTile, or one half of it, for one key head, with the keys that it reads.
struct AttentionTask {
  ISOLINE_DEVICE AttentionTask(const AttentionArgs& all, uint32_t tile_index, uint32_t head,
                               uint32_t which_half = kNoIndex)
      : args(all),
        index(tile_index),
        tile(load(step_array<QueryTile>(all.step, all.step->tiles_at + all.tile_list) + index)),
        kv_head(head),
        half(which_half),
        value_scale(load(all.value_scales + head)) {
    if (half != kNoIndex) {
      if (tile.rows <= half * kMmaAttentionRows) return;
      tile.first_row += half * kMmaAttentionRows;
      tile.rows = smaller(tile.rows - half * kMmaAttentionRows, +kMmaAttentionRows);
    }
    first_key = first_visible(0) / kCacheBlockTokens * kCacheBlockTokens;
    end_key = last_visible(tile.rows - 1) + 1;
    if (is_split()) {
      first_key = larger(first_key, tile.segment * kSegmentKeys);
      end_key = smaller(end_key, (tile.segment + 1) * kSegmentKeys);
    }
  }

  // Reading the tile again spares the registers that would hold it through a long loop.
  ISOLINE_DEVICE AttentionTask reloaded() const { return {args, index, kv_head, half}; }

  ISOLINE_DEVICE bool is_split() const { return tile.segment != kNoIndex; }
  // Rows beyond the tile count as its last.
  ISOLINE_DEVICE uint32_t offset_in_chunk(uint32_t row) const {
    const uint32_t own = tile.first_row + smaller(row, tile.rows - 1);
    return static_cast<uint32_t>(own * args.inverse_group >> 32U);
  }
  ISOLINE_DEVICE uint32_t token_of(uint32_t row) const {
    return tile.chunk_token + offset_in_chunk(row);
  }
  ISOLINE_DEVICE uint32_t position_of(uint32_t row) const {
    return tile.chunk_position + offset_in_chunk(row);
  }
  ISOLINE_DEVICE uint32_t last_visible(uint32_t row) const {
    const uint32_t ahead = args.sees_whole_images
                               ? load(&token_info(args.step, token_of(row))->rest_of_image)
                               : args.ahead;
    return smaller(position_of(row) + ahead, tile.last_position);
  }
  ISOLINE_DEVICE uint32_t first_visible(uint32_t row) const {
    const uint32_t end = position_of(row) + 1;
    return end - smaller(end, args.window);
  }
  ISOLINE_DEVICE uint32_t head_of(uint32_t row) const {
    const uint32_t own = tile.first_row + smaller(row, tile.rows - 1);
    return (kv_head - offset_in_chunk(row)) * args.group + own;
  }
  ISOLINE_DEVICE const std::byte* query_of(uint32_t row) const {
    return row_of(args.queries, token_of(row)) +
           head_of(row) * args.padded_size * size_of(args.queries.type);
  }

  ISOLINE_DEVICE const std::byte* key_at(uint32_t position) const {
    const auto* tables = step_array<uint32_t>(args.step, &args.step->block_tables_at);
    const uint32_t entry = position / kCacheBlockTokens * args.cache.groups + args.cache.group;
    const uint32_t block = load(tables + (tile.block_table + entry));
    return key_row(args.cache, block, kv_head, position % kCacheBlockTokens);
  }
  ISOLINE_DEVICE uint32_t values_offset() const {
    return args.cache.values_at * args.cache.row_bytes;
  }

  ISOLINE_DEVICE float* partial_of(uint32_t segment, uint32_t row) const {
    const size_t first = size_t{tile.first_partial + segment * tile.rows + row} * args.kv_heads;
    return args.partials + (first + kv_head) * (args.padded_size + kPartialExtraFloats);
  }

  // Writes columns of a row: as they are if the tile is split, and else normalized. sums_of(i)
  // gives those from column + 8 i on.
  template <uint32_t kRuns, typename SumsOf>
  ISOLINE_DEVICE void write(uint32_t row, uint32_t column, Softmax softmax, SumsOf sums_of) const {
    if (row >= tile.rows) return;
    const auto for_each_run = [&](const auto& put) {
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kRuns; ++i) {
        if (column + 8 * i < args.head_size) put(column + 8 * i, sums_of(i));
      }
    };
    if (!is_split()) {
      const ResultRow result = result_of(row, softmax);
      return for_each_run([&](uint32_t at, const auto& sums) { result.write(at, sums); });
    }
    float* partial = partial_of(tile.segment, row);
    for_each_run([&](uint32_t at, const auto& sums) { store_as(partial + at, sums); });
    if (column == 0) store_as(partial + args.padded_size, softmax);
  }

  ISOLINE_DEVICE ResultRow result_of(uint32_t row, Softmax softmax) const {
    ResultRow result{args.out, value_scale};
    result.out.data =
        row_of(args.out, token_of(row)) + head_of(row) * args.head_size * size_of(args.out.type);
    if (args.sinks != nullptr) {
      result.kept = SoftmaxMerge(softmax, {load(args.sinks + head_of(row)), 1}).kept;
      result.zero = 0;
    }
    result.scale /= softmax.sum;
    return result;
  }

  const AttentionArgs& args;
  uint32_t index;
  QueryTile tile;
  uint32_t kv_head;
  uint32_t half;
  float value_scale;
  uint32_t first_key = 0;  // At the start of a block.
  uint32_t end_key = 0;
};

// A warp merges the segments' partials for 128 columns of a row. Each lane works out one segment's
// SoftmaxMerge, which depends on the earlier ones only through their largest maximum.
ISOLINE_DEVICE void merge_segments(const AttentionTask& task, uint32_t row, uint32_t first_column,
                                   uint32_t first_segment, uint32_t end_segment) {
  constexpr uint32_t kBatch = 8;
  const uint32_t column = first_column + 4 * lane_index();
  const uint32_t lane = lane_index() % kBatch;
  const float* partials = task.partial_of(first_segment, row);
  const size_t stride = task.partial_of(1, row) - task.partial_of(0, row);
  const uint32_t count = end_segment - first_segment;
  float max = -kInfinity;  // Until there are keys.
  float sum = 0;
  Floats4 sums{};
  ISOLINE_NO_UNROLL
  for (uint32_t first = 0; first < count; first += kBatch, partials += kBatch * stride) {
    Softmax part;
    if (first + lane < count)
      part = load_as<Softmax>(partials + lane * stride + task.args.padded_size);
    Floats4 more[kBatch] = {};
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kBatch; ++i) {
      if (first + i < count && column < task.args.head_size) {
        more[i] = load_as<Floats4>(partials + i * stride + column);
      }
    }
    float before = max;
    float all = part.sum == 0 ? -kInfinity : part.max;
    ISOLINE_UNROLL
    for (uint32_t distance = 1; distance < kBatch; distance *= 2) {
      const float others = shuffle_xor(all, distance);
      if ((lane & distance) != 0) before = fmaxf(before, others);
      all = fmaxf(all, others);
    }
    max = fmaxf(max, all);
    Softmax earlier{before, before == -kInfinity ? 0.0F : 1.0F};
    const SoftmaxMerge own(earlier, part);
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kBatch; ++i) {
      const SoftmaxMerge merge = own.of_lane(i);
      const float next = merge(sum, float_of(shuffle(bits_of(part.sum), i)));
      if (first + i >= count) continue;
      sum = next;
      ISOLINE_UNROLL
      for (uint32_t e = 0; e < 4; ++e) sums[e] = merge(sums[e], more[i][e]);
    }
  }
  const ResultRow result = task.result_of(row, {sum == 0 ? 0 : max, sum});
  if (column < task.args.head_size) result.write<2>(column, {sums[0], sums[1]});
  if (column + 2 < task.args.head_size) result.write<2>(column + 2, {sums[2], sums[3]});
}

// In split decoding, the block that finishes last merges the segments.
ISOLINE_DEVICE void end_split(const AttentionTask& task, uint32_t blocks_per_segment) {
  const uint32_t first = task.first_visible(0) / kSegmentKeys;
  const uint32_t end = task.last_visible(task.tile.rows - 1) / kSegmentKeys + 1;
  uint32_t* counter = task.args.finished_blocks + task.tile.split * task.args.kv_heads;
  if (!is_last_block(counter + task.kv_head, (end - first) * blocks_per_segment)) return;
  ISOLINE_NO_UNROLL
  for (uint32_t row = warp_index(); row < task.tile.rows; row += thread_count() / kWarpSize) {
    ISOLINE_NO_UNROLL
    for (uint32_t column = 0; column < task.args.head_size; column += 4 * kWarpSize) {
      merge_segments(task, row, column, first, end);
    }
  }
}

// Calls use(task) for this block's share of the step's tiles. So many blocks share a key head.
template <typename Use>
ISOLINE_DEVICE void for_each_task(const AttentionArgs& args, uint32_t blocks_per_head, Use use,
                                  uint32_t half = kNoIndex) {
  ISOLINE_NO_UNROLL
  for (uint32_t i = block_y(); i < load(args.step->tiles + args.tile_list); i += grid_y()) {
    const AttentionTask task(args, i, block_x() / blocks_per_head, half);
    if (task.first_key < task.end_key) use(task);
  }
}

}  // namespace isoline::backends::cuda::kernels
