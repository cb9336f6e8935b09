#pragma once

#include "backends/cuda/kernels/codes.h"
#include "backends/cuda/kernels/quantize.h"

// The embedding, which reads one row of a matrix in any format.
namespace isoline::backends::cuda::kernels {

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
