#pragma once

#include "backends/cuda/kernels/codes.h"
#include "backends/cuda/kernels/picks.h"
#include "backends/cuda/kernels/rows.h"

// Kernels that make or read one row in a matrix's own order of places.
namespace isoline::backends::cuda::kernels {

ISOLINE_DEVICE uint32_t column_at(uint32_t place, uint32_t places, const uint32_t* columns) {
  if (place >= places) return kNoIndex;
  return columns != nullptr ? load(columns + place) : place;
}

// See quant_blocks.h. A thread takes four places.
ISOLINE_DEVICE void quantize_places(const QuantizeArgs& args, uint32_t pick, uint32_t first) {
  constexpr float kShifter = 0x1.8p23F;
  const WeightKind kind = args.layout.kind;
  const uint32_t all_places = args.layout.records * record_places(kind);
  if (first >= all_places) return;
  const StripMatrix matrix = matrix_of(args.bank, expert_of(args.picks, pick));
  if (matrix.strips == nullptr) return;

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

  const uint32_t lanes = block_places(kind) / 4;
  const auto size_of = [](float value) { return bits_of(value) & 0x7FFF'FFFFU; };
  for (uint32_t term = 0; term < args.terms; ++term) {
    // Compared as integers, a NaN is the largest. It then reaches the sums through the scale.
    uint32_t size =
        larger(larger(size_of(x[0]), size_of(x[1])), larger(size_of(x[2]), size_of(x[3])));
    if (kind == WeightKind::kInt8 || kind == WeightKind::kIq4) {
      size = larger(size, larger(size_of(x[0] + x[1]), size_of(x[2] + x[3])));
    }
    const float largest = float_of(largest_of_lanes(lanes, size));
    const float step = largest / 127;
    const float inverse = largest < 1e-30F ? 0 : 127 / largest;
    uint32_t codes = 0;
    uint32_t sum = 0;
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 4; ++i) {
      const float shifted = x[i] * inverse + kShifter;
      const uint32_t code = bits_of(shifted) - kShifterBits;
      codes |= (code & 0xFFU) << (8 * i);
      sum += code;
      x[i] -= (shifted - kShifter) * step;
    }
    sum = sum_of_lanes(lanes, sum);
    std::byte* out = row_of(args.out, pick) + term * args.term_stride;
    store_as(out + first, codes);
    if (lane_index() % lanes != 0) continue;
    const float scale =
        step + (step - step);  // NOLINT(misc-redundant-expression): NaN if infinite.
    const Zero zero = args.layout.zero;
    uint32_t start = zero == Zero::kMiddle ? kShifterBits + symmetric_zero(kind) * sum : 0 - sum;
    if (zero == Zero::kOffset)
      start = bits_of(scale * static_cast<float>(static_cast<int32_t>(start)));
    store_as(out + all_places + first / block_places(kind) * sizeof(BlockScale),
             BlockScale{scale, start});
  }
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
  if (args.table.column_factors != nullptr) value *= load(args.table.column_factors + column);
  if (const Delta* adapter = adapter_of(&args.step->tokens, row)) {
    value = adapt_embedding(load(adapter + args.node), args.operands, token, column, value);
  }
  store_element(args.out, row, column, value);
}

}  // namespace isoline::backends::cuda::kernels
