#pragma once

#include "backends/cuda/kernels/picks.h"
#include "checkpoint/rotation.h"

// Quantizes activations for integer weights, as quant_blocks.h says.
namespace isoline::backends::cuda::kernels {

// A thread's columns of a row; see kWarpColumns.
using QuadPair = Floats4[2];

// Of one of them. The blocks along the grid's y share the row.
ISOLINE_DEVICE uint32_t first_column_of(uint32_t quad) {
  const uint32_t warp = (block_y() * thread_count() + thread_index()) / kWarpSize;
  return warp * kWarpColumns + quad * kWarpColumns / 2 + 4 * lane_index();
}

ISOLINE_DEVICE uint32_t column_at(uint32_t place, uint32_t places, const uint32_t* columns) {
  if (place >= places) return kNoIndex;
  return columns != nullptr ? load(columns + place) : place;
}

ISOLINE_DEVICE float butterfly_of_lanes(float x, uint32_t distance) {
  return fmaf(x, (lane_index() & distance) != 0 ? -1.0F : 1.0F, shuffle_xor(x, distance));
}

// As checkpoint::rotate does. Half a warp has a run.
ISOLINE_DEVICE Floats4 rotate(Floats4 x, uint32_t first) {
  ISOLINE_UNROLL
  for (uint32_t i = 0; i < 4; ++i) x[i] *= checkpoint::rotation_gain(first + i);
  x = {x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]};
  x = {x[0] + x[2], x[1] + x[3], x[0] - x[2], x[1] - x[3]};
  ISOLINE_UNROLL
  for (uint32_t i = 0; i < checkpoint::kRotatedRun / 4; ++i) {
    x[i % 4] = butterfly_of_lanes(x[i % 4], 1U << (i / 4));
  }
  return x;
}

// Compared as integers, a NaN is the largest. It then reaches the sums through the scale.
ISOLINE_DEVICE uint32_t largest_size(const Floats4& x, WeightKind kind) {
  const auto size_of = [](float value) { return bits_of(value) & 0x7FFF'FFFFU; };
  const uint32_t size =
      larger(larger(size_of(x[0]), size_of(x[1])), larger(size_of(x[2]), size_of(x[3])));
  if (kind != WeightKind::kInt8 && kind != WeightKind::kIq4) return size;
  return larger(size, larger(size_of(x[0] + x[1]), size_of(x[2] + x[3])));
}

ISOLINE_DEVICE BlockScale block_scale(const MatrixLayout& layout, float step, uint32_t sum) {
  const float scale = step + (step - step);  // NOLINT(misc-redundant-expression): NaN if infinite.
  if (layout.zero == Zero::kOffset)
    return {scale, bits_of(scale * static_cast<float>(static_cast<int32_t>(0 - sum)))};
  if (layout.zero == Zero::kStored || layout.blocks_per_scale > 1) return {scale, 0 - sum};
  return {scale, kShifterBits + symmetric_zero(layout.kind) * sum};
}

// Combines the values of all lanes and quads that share a scale.
template <typename InWarp, typename Combine>
ISOLINE_DEVICE Words2 across_scale(const MatrixLayout& layout, Words2 own, InWarp in_warp,
                                   Combine combine) {
  if (layout.blocks_per_scale == 1) {
    const uint32_t lanes = block_places(layout.kind) / 4;
    return {across_lanes(lanes, own[0], combine), across_lanes(lanes, own[1], combine)};
  }
  own = {in_warp(own[0]), in_warp(own[1])};
  const uint32_t both = combine(own[0], own[1]);
  return layout.blocks_per_scale == 8 ? Words2{both, both} : own;
}

// `layout` and `terms` are those of `args`, with whatever the caller knows of them as constants.
ISOLINE_DEVICE void quantize_as(const QuantizeArgs& args, const MatrixLayout& layout,
                                uint32_t terms, uint32_t pick, QuadPair& x) {
  constexpr float kShifter = 0x1.8p23F;
  if (first_column_of(0) - 4 * lane_index() >= args.padded_places) return;
  if (layout.rotated_places > 0) {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2; ++i) {
      const Floats4 rotated = rotate(x[i], 4 * lane_index());
      if (first_column_of(i) < layout.rotated_places) x[i] = rotated;
    }
  }
  const uint32_t shift = block_places(layout.kind) == 16 ? 4 : 5;
  ISOLINE_NO_UNROLL
  for (uint32_t term = 0; term < terms; ++term) {
    const Words2 sizes = across_scale(
        layout, {largest_size(x[0], layout.kind), largest_size(x[1], layout.kind)},
        [](uint32_t own) { return largest_in_warp(own); },
        [](uint32_t a, uint32_t b) { return larger(a, b); });
    Floats2 steps;
    Words2 codes{};
    Words2 sums{};
    float inverse = 0;
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2; ++i) {
      steps[1] = i > 0 ? steps[0] : 0;
      if (const float largest = float_of(sizes[i]); i == 0 || layout.blocks_per_scale < 8) {
        steps[i] = largest / 127;
        inverse = largest < 1e-30F ? 0 : 127 / largest;
      }
      ISOLINE_UNROLL
      for (uint32_t e = 0; e < 4; ++e) {
        const float shifted = x[i][e] * inverse + kShifter;
        const uint32_t code = bits_of(shifted) - kShifterBits;
        codes[i] |= (code & 0xFFU) << (8 * e);
        sums[i] += code;
        x[i][e] -= (shifted - kShifter) * steps[i];
      }
    }
    sums = across_scale(
        layout, sums, [](uint32_t own) { return sum_in_warp(own); },
        [](uint32_t a, uint32_t b) { return a + b; });
    std::byte* out = row_of(args.out, pick) + term * args.term_stride;
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2; ++i) {
      const uint32_t place = first_column_of(i);
      const BlockScale scale = block_scale(layout, steps[i], sums[i]);
      if (place < args.padded_places) store_as(out + place, codes[i]);
      if (place < args.padded_places && place >> shift << shift == place) {
        store_as(out + args.padded_places + (place >> shift) * sizeof scale, scale);
      }
    }
  }
}

// `x` has the column factors already, and zeros after the last place. The whole warp takes part.
ISOLINE_DEVICE void quantize_quads(const QuantizeArgs& args, uint32_t pick, QuadPair& x) {
  const MatrixLayout& layout = args.layout;
  if (layout.blocks_per_scale == 8 && layout.kind == WeightKind::kInt4 && args.terms == 1) {
    const MatrixLayout rotated{
        .kind = WeightKind::kInt4, .blocks_per_scale = 8, .rotated_places = layout.rotated_places};
    return quantize_as(args, rotated, 1, pick, x);
  }
  if (layout.blocks_per_scale == 4 && args.terms == 1) {
    return quantize_as(args, {.kind = WeightKind::kInt4, .blocks_per_scale = 4}, 1, pick, x);
  }
  quantize_as(args, layout, args.terms, pick, x);
}

// For places that are the columns themselves, in whole quads.
struct ColumnFactors {
  ISOLINE_DEVICE ColumnFactors(const float* all, uint32_t places) : exist(all != nullptr) {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2; ++i) {
      if (exist && first_column_of(i) < places) own[i] = load_as<Floats4>(all + first_column_of(i));
    }
  }
  ISOLINE_DEVICE void apply(QuadPair& x) const {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2; ++i) x[i] = exist ? times(x[i], own[i]) : x[i];
  }

  bool exist;
  QuadPair own = {};
};

// Zeros for the quads from `width` on.
ISOLINE_DEVICE void load_quads(const Rows& rows, uint32_t row, uint32_t width, QuadPair& x) {
  with_constant_type(Rows{rows.data, rows.stride, rows.type}, [&](const Rows& typed) {
    Words4 words[2] = {};
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2; ++i) {
      if (first_column_of(i) < width) words[i] = load_unwidened(typed, row, first_column_of(i));
    }
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2; ++i) x[i] = widen(typed.type, words[i]);
  });
}

ISOLINE_DEVICE void quantize_activations(const QuantizeArgs& args) {
  let_next_kernel_start();
  const uint32_t pick = block_x();
  const bool has_pick = pick < load(&args.rows->count) * args.picks.top_k;
  const uint32_t row = pick / args.picks.per_input;
  wait_for_earlier_kernels();
  if (!has_pick) return;
  const StripMatrix matrix = matrix_of(args.bank, expert_of(args.picks, pick));
  if (matrix.strips == nullptr) return;
  QuadPair x = {};
  if (matrix.columns == nullptr && args.places % 4 == 0) {
    const ColumnFactors factors(matrix.column_factors, args.places);
    load_quads(args.x, row, args.places, x);
    factors.apply(x);
  } else {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 8; ++i) {
      const uint32_t column =
          column_at(first_column_of(i / 4) + i % 4, args.places, matrix.columns);
      if (column == kNoIndex) continue;
      x[i / 4][i % 4] = load_element(args.x, row, column);
      if (matrix.column_factors != nullptr) x[i / 4][i % 4] *= load(matrix.column_factors + column);
    }
  }
  quantize_quads(args, pick, x);
}

}  // namespace isoline::backends::cuda::kernels
