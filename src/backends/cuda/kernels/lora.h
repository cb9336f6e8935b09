#pragma once

#include "backends/cuda/kernels/activation.h"
#include "backends/cuda/kernels/matmul_args.h"
#include "backends/cuda/kernels/picks.h"

// LoRA shrink and expand. Each row finds its own adapter, so one launch serves any mix of them.
namespace isoline::backends::cuda::kernels {

// The picks that one block takes: a LoraSpan, or with experts one pick. Without experts none of
// this depends on the kernel before, so the block is ready by the time that has ended.
struct LoraTile {
  ISOLINE_DEVICE explicit LoraTile(const LoraArgs& all)
      : args(all), all_reduced(load(&all.step->reduced)), stride(load(&all.step->rank)) {
    const StepRows rows = load(args.rows);
    if (args.picks.routes.data != nullptr) {
      wait_for_earlier_kernels();
      if (block_x() >= rows.count * args.picks.top_k) return;
      first = block_x();
      count = 1;
      adapter = adapter_of(args.rows, first / args.picks.top_k);
    } else if (block_x() < rows.span_count) {
      const LoraSpan span = load(rows.spans + block_x());
      first = span.first;
      count = span.count;
      adapter = span.adapter;
    }
  }

  ISOLINE_DEVICE Delta delta_of(uint32_t projection) const {
    if (adapter == nullptr) return {};
    const LoraArgs::Projection& own = args.projections[projection];
    const uint32_t* nodes = own.expert_nodes;
    return load(adapter +
                (nodes != nullptr ? load(nodes + expert_of(args.picks, first)) : own.node));
  }

  ISOLINE_DEVICE uint32_t input_row(uint32_t i) const { return (first + i) / args.picks.per_input; }

  ISOLINE_DEVICE float* reduced(uint32_t i, uint32_t projection) const {
    const size_t index = size_t{first + i} * kMaxLoraProjections + projection;
    return all_reduced + index * stride;
  }

  const LoraArgs& args;
  float* all_reduced;
  uint32_t stride;
  uint32_t first = 0;
  uint32_t count = 0;
  const Delta* adapter = nullptr;
};

// The CPU's one chain. Thread i gets row i's sum.
ISOLINE_DEVICE float shrink_in_order(const LoraTile& tile, const Delta& delta, uint32_t direction) {
  const uint32_t depth = tile.args.depth;
  if (thread_index() >= tile.count) return 0;
  const uint32_t row = tile.input_row(thread_index());
  float sum = 0;
  ISOLINE_UNROLL_BY_4
  for (uint32_t i = 0; i < depth + depth % 2; ++i) {
    const uint32_t k = i ^ delta.down_odd_first;
    if (k >= depth) continue;
    sum = fmaf(load_element(delta.down, direction, k), load_element(tile.args.x, row, k), sum);
  }
  return sum;
}

// The threads share the depth, in an order that depends on nothing else. Thread i gets row i's sum.
template <uint32_t kRows>
ISOLINE_DEVICE float shrink_by_threads(const LoraTile& tile, const Delta& delta,
                                       uint32_t direction) {
  const uint32_t depth = tile.args.depth;
  const uint32_t first_row = tile.input_row(0);
  float sums[kRows] = {};
  ISOLINE_NO_UNROLL
  for (uint32_t k = 4 * thread_index(); k < depth; k += 4 * kLoraShrinkThreads) {
    const Words4 weights = load_unwidened(delta.down, direction, k);
    Words4 rows[kRows];
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kRows; ++i) {
      rows[i] = load_unwidened(tile.args.x, first_row + smaller(i, tile.count - 1), k);
    }
    const Floats4 down = widen(delta.down.type, weights);
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kRows; ++i) {
      const Floats4 x = widen(tile.args.x.type, rows[i]);
      ISOLINE_UNROLL
      for (uint32_t e = 0; e < 4; ++e) sums[i] = fmaf(down[e], k + e < depth ? x[e] : 0, sums[i]);
    }
  }
  barrier();
  ISOLINE_UNROLL
  for (uint32_t i = 0; i < kRows; ++i) {
    if (i >= tile.count) break;
    const float sum = sum_of_lanes(kWarpSize, sums[i]);
    if (lane_index() == 0) store_shared(4 * (warp_index() * kRows + i), sum);
  }
  barrier();
  float total = 0;
  for (uint32_t warp = 0; warp < thread_count() / kWarpSize && thread_index() < tile.count;
       ++warp) {
    total += load_shared<float>(4 * (warp * kRows + thread_index()));
  }
  return total;
}

// A block takes one direction at a time.
template <uint32_t kRows>
ISOLINE_DEVICE void shrink(const LoraArgs& args) {
  const LoraTile tile(args);
  if (tile.count == 0) return wait_for_earlier_kernels();
  const uint32_t projection = block_y() % args.count;
  const Delta delta = tile.delta_of(projection);
  if (const uint32_t at = 128 * thread_index();
      block_y() / args.count < delta.rank && at < delta.down.stride) {
    prefetch(row_of(delta.down, block_y() / args.count) + at);
  }
  wait_for_earlier_kernels();
  ISOLINE_NO_UNROLL
  for (uint32_t direction = block_y() / args.count; direction < delta.rank;
       direction += grid_y() / args.count) {
    const float sum = args.is_portable ? shrink_in_order(tile, delta, direction)
                                       : shrink_by_threads<kRows>(tile, delta, direction);
    if (thread_index() >= tile.count) continue;
    store(tile.reduced(thread_index(), projection) + direction,
          rounded(args.operands, sum * delta.scale));
  }
}

// Four channels of one projection, for each of the tile's rows. The adapter's terms go on with the
// chain of the base weights.
template <uint32_t kRows>
ISOLINE_DEVICE void expand_channels(const LoraTile& tile, uint32_t projection, const Delta& delta,
                                    uint32_t channel, Floats4 (&y)[kRows]) {
  const LoraArgs::Projection& own = tile.args.projections[projection];
  ISOLINE_UNROLL
  for (uint32_t i = 0; i < kRows; ++i) {
    const uint32_t pick = tile.first + smaller(i, tile.count - 1);
    y[i] = load_as<Floats4>(floats_of(own.sums, pick) + channel);
  }
  const float* reduced = tile.reduced(0, projection);
  const uint32_t stride = kMaxLoraProjections * tile.stride;
  constexpr uint32_t kBatch = kRows > 2 ? 8 : 16;  // Directions that are asked for together.
  ISOLINE_NO_UNROLL
  for (uint32_t first = 0; first < delta.rank; first += kBatch) {
    Words4 ups[kBatch];
    float xs[kBatch][kRows];
    ISOLINE_UNROLL
    for (uint32_t turn = 0; turn < kBatch; ++turn) {
      const uint32_t direction = smaller(first + (turn ^ delta.up_odd_first), delta.rank - 1);
      ups[turn] = load_unwidened(delta.up, direction, channel);
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kRows; ++i) {
        xs[turn][i] = i < tile.count ? load(reduced + i * stride + direction) : 0;
      }
    }
    ISOLINE_UNROLL
    for (uint32_t turn = 0; turn < kBatch; ++turn) {
      if (first + (turn ^ delta.up_odd_first) >= delta.rank) continue;
      const Floats4 up = widen(delta.up.type, ups[turn]);
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 4 * kRows; ++i) {
        y[i / 4][i % 4] = fmaf(up[i % 4], xs[turn][i / 4], y[i / 4][i % 4]);
      }
    }
  }
  const float* bias = own.bias;
  if (bias != nullptr) {
    bias +=
        expert_of(tile.args.picks, tile.first) * ceil_div(own.channels, kColumnUnit) * kColumnUnit;
  }
  const Affine affine(delta.gains, delta.bias != nullptr ? delta.bias : bias, channel);
  ISOLINE_UNROLL
  for (Floats4& row : y) row = affine(row);
}

// For the block's channels, of which there are four for each thread.
ISOLINE_DEVICE void prefetch_up(const Delta& delta, uint32_t first_channel) {
  const auto size = static_cast<uint32_t>(size_of(delta.up.type));
  const uint32_t bytes = 4 * kLoraThreads * size;
  const uint32_t at = first_channel * size + 128 * thread_index() % bytes;
  const uint32_t direction = 128 * thread_index() / bytes;
  if (direction < delta.rank && at < delta.up.stride) prefetch(row_of(delta.up, direction) + at);
}

template <uint32_t kRows>
ISOLINE_DEVICE void expand(const LoraArgs& args) {
  const LoraTile tile(args);
  const uint32_t results = args.is_gated ? 1 : args.count;
  const uint32_t projection = block_y() % results;
  const uint32_t channel = 4 * (block_y() / results * kLoraThreads + thread_index());
  if (tile.count == 0) return wait_for_earlier_kernels();
  const Delta deltas[] = {tile.delta_of(projection), args.is_gated ? tile.delta_of(1) : Delta()};
  ISOLINE_UNROLL
  for (const Delta& delta : deltas) prefetch_up(delta, channel - 4 * thread_index());
  wait_for_earlier_kernels();
  if (channel >= args.projections[projection].channels) return;
  Floats4 y[kRows];
  Floats4 up[kRows] = {};
  expand_channels(tile, projection, deltas[0], channel, y);
  if (args.is_gated) expand_channels(tile, 1, deltas[1], channel, up);
  ISOLINE_UNROLL
  for (uint32_t i = 0; i < kRows; ++i) {
    if (i >= tile.count) break;
    ISOLINE_UNROLL
    for (uint32_t e = 0; e < 4; ++e) y[i][e] = activate(args.fn, y[i][e]);
    if (args.is_gated) y[i] = times(y[i], up[i]);
    if (args.residual.data != nullptr) {
      y[i] = plus(y[i], load_elements(args.residual, tile.first + i, channel));
    }
    store_elements(args.projections[projection].out, tile.first + i, channel, y[i]);
  }
}

}  // namespace isoline::backends::cuda::kernels
