#pragma once

#include "backends/cuda/kernels/codes.h"
#include "backends/cuda/kernels/picks.h"
#include "backends/cuda/kernels/rows.h"
#include "checkpoint/rotation.h"

// Kernels that make or read one row in a matrix's own order of places.
namespace isoline::backends::cuda::kernels {

ISOLINE_DEVICE uint32_t column_at(uint32_t place, uint32_t places, const uint32_t* columns) {
  if (place >= places) return kNoIndex;
  return columns != nullptr ? load(columns + place) : place;
}

ISOLINE_DEVICE float butterfly_of_lanes(float x, uint32_t distance) {
  return shuffle_xor(x, distance) + ((lane_index() & distance) != 0 ? -x : x);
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

// Four places of a pick's input, times the column factors.
ISOLINE_DEVICE Floats4 load_places(const QuantizeArgs& args, const StripMatrix& matrix,
                                   uint32_t pick, uint32_t first) {
  const uint32_t row = pick / args.picks.per_input;
  const bool is_whole = matrix.columns == nullptr && first + 4 <= args.places;
  Floats4 x = is_whole ? load_elements(args.x, row, first) : Floats4{};
  ISOLINE_UNROLL
  for (uint32_t i = 0; i < 4; ++i) {
    const uint32_t column = column_at(first + i, args.places, matrix.columns);
    if (column == kNoIndex) continue;
    if (!is_whole) x[i] = load_element(args.x, row, column);
    if (matrix.column_factors != nullptr) x[i] *= load(matrix.column_factors + column);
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

inline constexpr uint32_t kWarpPlaces = 4 * kWarpSize;

// See quant_blocks.h. A thread takes four places, in each of kParts warps' worth that share a
// scale.
template <uint32_t kParts>
ISOLINE_DEVICE void quantize_parts(const QuantizeArgs& args, const StripMatrix& matrix,
                                   uint32_t pick, uint32_t first) {
  constexpr float kShifter = 0x1.8p23F;
  const MatrixLayout& layout = args.layout;
  const uint32_t all_places = layout.records * record_places(layout.kind);
  const uint32_t length = block_places(layout.kind);
  const uint32_t lanes = layout.blocks_per_scale > 1 ? kWarpSize : length / 4;
  Floats4 x[kParts];
  ISOLINE_UNROLL
  for (uint32_t part = 0; part < kParts; ++part) {
    x[part] = load_places(args, matrix, pick, first + part * kWarpPlaces);
  }
  ISOLINE_UNROLL
  for (uint32_t part = 0; part < kParts && kParts > 1; ++part) {
    const Floats4 rotated = rotate(x[part], first);
    if (first + part * kWarpPlaces < layout.rotated_places) x[part] = rotated;
  }

  for (uint32_t term = 0; term < args.terms; ++term) {
    const uint32_t size =
        larger(largest_size(x[0], layout.kind), largest_size(x[kParts - 1], layout.kind));
    const float largest = float_of(largest_of_lanes(lanes, size));
    const float step = largest / 127;
    const float inverse = largest < 1e-30F ? 0 : 127 / largest;
    uint32_t codes[kParts] = {};
    uint32_t sum = 0;
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 4 * kParts; ++i) {
      const float shifted = x[i / 4][i % 4] * inverse + kShifter;
      const uint32_t code = bits_of(shifted) - kShifterBits;
      codes[i / 4] |= (code & 0xFFU) << (i % 4 * 8);
      sum += code;
      x[i / 4][i % 4] -= (shifted - kShifter) * step;
    }
    const BlockScale scale = block_scale(layout, step, sum_of_lanes(lanes, sum));
    std::byte* out = row_of(args.out, pick) + term * args.term_stride;
    ISOLINE_UNROLL
    for (uint32_t part = 0; part < kParts; ++part) {
      const uint32_t place = first + part * kWarpPlaces;
      if (place >= all_places) break;
      store_as(out + place, codes[part]);
      if (place % length == 0) store_as(out + all_places + place / length * sizeof scale, scale);
    }
  }
}

ISOLINE_DEVICE void quantize_places(const QuantizeArgs& args, uint32_t pick, uint32_t first) {
  if (first >= args.layout.records * record_places(args.layout.kind)) return;
  const StripMatrix matrix = matrix_of(args.bank, expert_of(args.picks, pick));
  if (matrix.strips == nullptr) return;
  if (args.layout.blocks_per_scale < 8) return quantize_parts<1>(args, matrix, pick, first);
  // A warp takes the next one's places too, which saves an exchange through shared memory.
  if (first / kWarpPlaces % 2 == 0) quantize_parts<2>(args, matrix, pick, first);
}

ISOLINE_DEVICE void quantize_activations(const QuantizeArgs& args) {
  if (block_x() >= load(&args.rows->count) * args.picks.top_k) return;
  quantize_places(args, block_x(), 4 * (block_y() * kQuantizeThreads + thread_index()));
}

ISOLINE_DEVICE float value_of_fp4(uint32_t code) {
  const float size = static_cast<float>(0xC864'3210U >> (code % 8 * 4) & 0xFU) / 2;
  return code < 8 ? size : -size;
}

// One weight, as checkpoint::dequantize gives it before any column factor.
ISOLINE_DEVICE float read_weight(const MatrixLayout& layout, const StripMatrix& matrix,
                                 uint32_t channel, uint32_t place) {
  const WeightKind kind = layout.kind;
  const uint32_t row = channel % kStripChannels;
  const std::byte* record = matrix.strips + channel / kStripChannels * layout.strip_bytes() +
                            size_t{place / record_places(kind)} * layout.record_bytes;
  place %= record_places(kind);
  const uint32_t bit = bit_of_place(kind, place);
  const uint32_t bits =
      load_as<uint32_t>(record + swizzled(row, bit / 128) + bit % 128 / 32 * 4) >> (bit % 32);
  if (kind == WeightKind::kF32) return float_of(bits);
  if (!is_quantized(kind))
    return widen(kind == WeightKind::kBf16 ? DType::kBf16 : DType::kF16, bits);

  const uint32_t index = scale_index(place / block_places(kind) >> layout.scale_shift, row);
  const auto of_block = [&](uint32_t floats_at, uint32_t bytes_at) {
    const float stored = layout.scale_type == DType::kE8m0
                             ? widen_e8m0(load_as<uint8_t>(record + floats_at + index))
                             : load_element(record + floats_at, layout.scale_type, index);
    if (layout.sub_scales_at == 0) return stored;
    const uint32_t own = bytes_at + scale_index(place / block_places(kind), row);
    return stored * value_of_sub_scale(load_as<uint8_t>(record + own));
  };
  float scale = of_block(scales_at(kind), layout.sub_scales_at);
  if (matrix.factors != nullptr) scale *= load(matrix.factors + channel);
  if (kind == WeightKind::kE4m3) return widen(DType::kE4m3, bits) * scale;
  if (kind == WeightKind::kFp4) return value_of_fp4(bits & 0xFU) * scale;
  uint32_t code = bits & (kind == WeightKind::kInt8 ? 0xFFU : 0xFU);
  if (kind == WeightKind::kIq4) code = look_up_levels(kind, code) & 0xFFU;
  if (high_bits_of(kind) > 0) {
    const uint32_t at = high_bit_of_place(kind, row, place);
    const uint32_t high = load_as<uint8_t>(record + at / 8);
    code |= (high >> (at % 8) & ((1U << high_bits_of(kind)) - 1)) << 4U;
  }
  if (layout.zero == Zero::kOffset)
    return static_cast<float>(code) * scale - of_block(layout.zeros_at, layout.sub_offsets_at());
  const uint32_t zero = layout.zero == Zero::kStored
                            ? load_as<uint8_t>(record + layout.zeros_at + index)
                            : symmetric_zero(kind);
  return (static_cast<float>(code) - static_cast<float>(zero)) * scale;
}

// As checkpoint::unrotate does. A warp has half of a run, and each lane also the other half's
// value.
ISOLINE_DEVICE float unrotate(uint32_t place, float own, float other) {
  static_assert(checkpoint::kRotatedRun == 2 * kWarpSize);
  ISOLINE_UNROLL
  for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
    own = butterfly_of_lanes(own, distance);
    other = butterfly_of_lanes(other, distance);
  }
  return (other + ((place & kWarpSize) != 0 ? -own : own)) * checkpoint::rotation_gain(place);
}

ISOLINE_DEVICE float adapt_embedding(const Delta& delta, DType operands, uint32_t token,
                                     uint32_t column, float value) {
  if (delta.table.data != nullptr) value = load_element(delta.table, token, column);
  for (uint32_t i = 0; i < delta.rank + delta.rank % 2; ++i) {
    const uint32_t direction = i ^ delta.up_odd_first;
    if (direction >= delta.rank) continue;
    const float reduced =
        rounded(operands, load_element(delta.down, token, direction) * delta.scale);
    value = fmaf(load_element(delta.up, direction, column), reduced, value);
  }
  return delta.gains != nullptr ? value * load(delta.gains + column) : value;
}

ISOLINE_DEVICE void embed(const EmbeddingArgs& args) {
  const uint32_t row = block_x();
  const uint32_t place = block_y() * kElementwiseThreads + thread_index();
  if (row >= load(&args.step->tokens.count)) return;
  const uint32_t column = column_at(place, args.places, args.table.columns);
  if (column == kNoIndex) return;
  int32_t given = load(&token_info(args.step, row)->token);
  if (given < 0) given = larger(load(args.sampled_tokens + ~given), 0);
  const uint32_t token = given - args.first_token;
  if (token >= args.tokens) return;

  float value = read_weight(args.layout, args.table, token, place);
  if (place < args.layout.rotated_places) {
    value = unrotate(place, value, read_weight(args.layout, args.table, token, place ^ kWarpSize));
  }
  if (args.table.column_factors != nullptr) value *= load(args.table.column_factors + column);
  if (const Delta* adapter = adapter_of(&args.step->tokens, row)) {
    value = adapt_embedding(load(adapter + args.node), args.operands, token, column, value);
  }
  store_element(args.out, row, column, value);
}

}  // namespace isoline::backends::cuda::kernels
