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

// The CPU's one chain.
ISOLINE_DEVICE float shrink_in_order(const LoraTile& tile, const Delta& delta, uint32_t own,
                                     uint32_t direction) {
  const uint32_t depth = tile.args.depth;
  const uint32_t row = tile.input_row(own);
  float sum = 0;
  ISOLINE_UNROLL_BY_4
  for (uint32_t i = 0; i < depth + depth % 2; ++i) {
    const uint32_t k = i ^ delta.down_odd_first;
    if (k >= depth) continue;
    sum = fmaf(load_element(delta.down, direction, k), load_element(tile.args.x, row, k), sum);
  }
  return sum;
}

// With one test of the type for all.
template <uint32_t kCount>
ISOLINE_DEVICE void widen_all(DType type, const Words4 (&words)[kCount],
                              Floats4 (&floats)[kCount]) {
  with_constant_type(Rows{.type = type}, [&](const Rows& known) {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kCount; ++i) floats[i] = widen(known.type, words[i]);
  });
}

// Sums kCount values over a warp in the order of sum_of_lanes, with a shuffle for each value rather
// than five. Lane i gets that of value i * kCount / 32.
template <uint32_t kCount, uint32_t kDistance = kWarpSize / 2>
ISOLINE_DEVICE float sum_each_over_lanes(const float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    return sum_of_lanes(2 * kDistance, values[0]);
  } else {
    const bool is_upper = (lane_index() & kDistance) != 0;
    float kept[kCount / 2];
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kCount / 2; ++i) {
      const float lower = values[i];
      const float upper = values[i + kCount / 2];
      kept[i] = (is_upper ? upper : lower) + shuffle_xor(is_upper ? lower : upper, kDistance);
    }
    return sum_each_over_lanes<kCount / 2, kDistance / 2>(kept);
  }
}

// The threads share the depth, in an order that depends on nothing else. Thread i gets the sum of
// row i % kRows, for the direction that is i / kRows after the first.
template <uint32_t kRows, uint32_t kDirections>
ISOLINE_DEVICE float shrink_by_threads(const LoraTile& tile, const Delta& delta, uint32_t first) {
  constexpr uint32_t kSums = kRows * kDirections;
  const uint32_t depth = tile.args.depth;
  const uint32_t first_row = tile.input_row(0);
  float sums[kSums] = {};
  constexpr uint32_t kBatch = kSums > 2 ? 1 : 3;  // Quads that are asked for together.
  constexpr uint32_t kStep = 4 * kLoraShrinkThreads;
  ISOLINE_NO_UNROLL
  for (uint32_t start = 4 * thread_index(); start < depth; start += kBatch * kStep) {
    const auto load_all = [&](const Rows& rows, uint32_t row, uint32_t last, auto& words) {
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < sizeof words / sizeof(Words4); ++i) {
        const uint32_t k = start + i % kBatch * kStep;
        if (k < depth) words[i] = load_unwidened(rows, smaller(row + i / kBatch, last), k);
      }
    };
    Words4 down_words[kDirections * kBatch] = {};
    Words4 x_words[kRows * kBatch] = {};
    load_all(delta.down, first, delta.rank - 1, down_words);
    load_all(tile.args.x, first_row, first_row + tile.count - 1, x_words);
    Floats4 down[kDirections * kBatch];
    Floats4 x[kRows * kBatch];
    widen_all(delta.down.type, down_words, down);
    widen_all(tile.args.x.type, x_words, x);
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 4 * kBatch; ++i) {
      const bool exists = start + i / 4 * kStep + i % 4 < depth;
      ISOLINE_UNROLL
      for (uint32_t sum = 0; sum < kSums; ++sum) {
        sums[sum] = fmaf(down[sum / kRows * kBatch + i / 4][i % 4],
                         exists ? x[sum % kRows * kBatch + i / 4][i % 4] : 0, sums[sum]);
      }
    }
  }
  const float sum = sum_each_over_lanes(sums);
  barrier();
  if (lane_index() % (kWarpSize / kSums) == 0) {
    store_shared(4 * (warp_index() * kSums + lane_index() * kSums / kWarpSize), sum);
  }
  barrier();
  if (thread_index() >= kSums) return 0;
  float total = 0;
  ISOLINE_UNROLL
  for (uint32_t warp = 0; warp < kLoraShrinkThreads / kWarpSize; ++warp) {
    if (warp * kWarpSize < thread_count())
      total += load_shared<float>(4 * (warp * kSums + thread_index()));
  }
  return total;
}

template <uint32_t kRows>
ISOLINE_DEVICE void shrink(const LoraArgs& args) {
  constexpr uint32_t kDirections = lora_directions_for(kRows);
  const LoraTile tile(args);
  if (tile.count == 0) return wait_for_earlier_kernels();
  const uint32_t projection = block_y() % args.count;
  const Delta delta = tile.delta_of(projection);
  const uint32_t first_own = block_y() / args.count * kDirections;
  if (const uint32_t at = 128 * thread_index(); first_own < delta.rank && at < delta.down.stride) {
    prefetch(row_of(delta.down, first_own) + at);
  }
  wait_for_earlier_kernels();
  ISOLINE_NO_UNROLL
  for (uint32_t first = first_own; first < delta.rank;
       first += grid_y() / args.count * kDirections) {
    const uint32_t row = thread_index() % kRows;
    const uint32_t direction = first + thread_index() / kRows;
    const bool has_sum = row < tile.count && direction < smaller(first + kDirections, delta.rank);
    const float sum = !args.is_portable ? shrink_by_threads<kRows, kDirections>(tile, delta, first)
                      : has_sum         ? shrink_in_order(tile, delta, row, direction)
                                        : 0;
    if (has_sum)
      store(tile.reduced(row, projection) + direction, rounded(args.operands, sum * delta.scale));
  }
}

// Four channels of one projection, for each of the tile's rows. The adapter's terms go on with the
// chain of the base weights.
template <uint32_t kRows>
class Expansion {
 public:
  // Without experts, this reads nothing that kernels write.
  ISOLINE_DEVICE Expansion(const LoraTile& tile, uint32_t projection, uint32_t channel)
      : tile_(tile),
        projection_(projection),
        own_(tile.args.projections[projection]),
        delta_(tile.delta_of(projection)),
        channel_(channel),
        affine_(delta_.gains, bias(), channel) {
    load_ups(0);
  }

  // A lane has one of the reduced inputs of each row, for all to use.
  ISOLINE_DEVICE void load_inputs() {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kRows; ++i) {
      y[i] = load_as<Floats4>(floats_of(own_.sums, tile_.first + smaller(i, tile_.count - 1)) +
                              channel_);
    }
    load_reduced(0);
  }

  ISOLINE_DEVICE void add_terms() {
    ISOLINE_NO_UNROLL
    for (uint32_t first = 0; first < delta_.rank; first += kBatch) {
      if (first > 0) {
        load_ups(first);
        load_reduced(first);
      }
      with_constant_type(Rows{.type = delta_.up.type}, [&](const Rows& known) {
        ISOLINE_UNROLL
        for (uint32_t turn = 0; turn < kBatch; ++turn) {
          const Floats4 up = widen(known.type, ups_[turn]);
          const bool exists = direction_of(first + turn) < delta_.rank;
          ISOLINE_UNROLL
          for (uint32_t i = 0; i < kRows; ++i) {
            const float x = float_of(shuffle(bits_of(reduced_[i]), turn));
            ISOLINE_UNROLL
            for (uint32_t e = 0; e < 4; ++e) y[i][e] = exists ? fmaf(up[e], x, y[i][e]) : y[i][e];
          }
        }
      });
    }
    ISOLINE_UNROLL
    for (Floats4& row : y) row = affine_(row);
  }

  Floats4 y[kRows];

 private:
  static constexpr uint32_t kBatch = kRows > 2 ? 8 : 16;  // Directions that are asked for together.

  ISOLINE_DEVICE const float* bias() const {
    if (delta_.bias != nullptr || own_.bias == nullptr) return delta_.bias;
    const uint32_t padded = ceil_div(own_.channels, kColumnUnit) * kColumnUnit;
    return own_.bias + expert_of(tile_.args.picks, tile_.first) * padded;
  }
  ISOLINE_DEVICE uint32_t direction_of(uint32_t turn) const { return turn ^ delta_.up_odd_first; }

  ISOLINE_DEVICE void load_ups(uint32_t first) {
    if (delta_.rank == 0) return;
    ISOLINE_UNROLL
    for (uint32_t turn = 0; turn < kBatch; ++turn) {
      ups_[turn] =
          load_unwidened(delta_.up, smaller(direction_of(first + turn), delta_.rank - 1), channel_);
    }
  }
  ISOLINE_DEVICE void load_reduced(uint32_t first) {
    const uint32_t direction = direction_of(first + lane_index() % kBatch);
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kRows; ++i) {
      const bool exists = i < tile_.count && direction < delta_.rank;
      reduced_[i] = exists ? load(tile_.reduced(i, projection_) + direction) : 0;
    }
  }

  const LoraTile& tile_;
  uint32_t projection_;
  const LoraArgs::Projection& own_;
  Delta delta_;
  uint32_t channel_;
  Affine affine_;
  Words4 ups_[kBatch] = {};
  float reduced_[kRows] = {};
};

// In a gated projection, a block's odd warps take the up projection, and hand it to the even ones.
template <uint32_t kRows>
ISOLINE_DEVICE void expand(const LoraArgs& args) {
  const LoraTile tile(args);
  if (tile.count == 0) return wait_for_earlier_kernels();
  const uint32_t projection = args.is_gated ? warp_index() % 2 : block_y() % args.count;
  const uint32_t warp = args.is_gated
                            ? (block_y() * kLoraThreads + thread_index()) / kWarpSize / 2
                            : block_y() / args.count * kLoraThreads / kWarpSize + warp_index();
  const uint32_t channel = 4 * (warp * kWarpSize + lane_index());
  const bool is_live = channel < args.projections[projection].channels;
  Expansion<kRows> own(tile, projection, is_live ? channel : 0);
  wait_for_earlier_kernels();
  own.load_inputs();
  Floats4 others[kRows] = {};
  ISOLINE_UNROLL
  for (uint32_t i = 0; i < kRows; ++i) {
    if (args.residual.data == nullptr || !is_live || i >= tile.count) continue;
    others[i] = load_as<Floats4>(floats_of(args.residual, tile.first + i) + channel);
  }
  own.add_terms();
  if (args.is_gated) {
    const uint32_t handed = 16 * (warp_index() / 2 * kRows * kWarpSize + lane_index());
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kRows && projection == 1; ++i)
      store_shared(handed + 16 * kWarpSize * i, own.y[i]);
    barrier();
    if (projection == 1) return;
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kRows; ++i)
      others[i] = load_shared<Floats4>(handed + 16 * kWarpSize * i);
  }
  if (!is_live) return;
  activate_all(args.fn, own.y);
  with_constant_type(args.projections[projection].out, [&](const Rows& out) {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kRows; ++i) {
      const Floats4 y = args.is_gated                   ? times(own.y[i], others[i])
                        : args.residual.data != nullptr ? plus(own.y[i], others[i])
                                                        : own.y[i];
      if (i < tile.count) store_elements(out, tile.first + i, channel, y);
    }
  });
}

}  // namespace isoline::backends::cuda::kernels
