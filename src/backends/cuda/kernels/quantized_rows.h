#pragma once

#include "backends/cuda/kernels/gemm_args.h"
#include "backends/cuda/kernels/numbers.h"

// Kernels that make or read one row in a matrix's own order of places.
namespace isoline::backends::cuda::kernels {

ISOLINE_DEVICE uint32_t column_at(uint32_t place, uint32_t places, const uint32_t* columns) {
  if (place >= places) return kNoIndex;
  return columns != nullptr ? load(columns + place) : place;
}

// See quant_blocks.h. A thread takes four places.
ISOLINE_DEVICE void quantize_activations(const QuantizeArgs& args) {
  constexpr float kShifter = 0x1.8p23F;
  const WeightKind kind = args.layout.kind;
  const uint32_t row = block_x();
  const uint32_t first = 4 * (block_y() * kQuantizeThreads + thread_index());
  const uint32_t all_places = args.layout.records * record_places(kind);
  if (row >= load(args.rows) || first >= all_places) return;

  Floats4 x{};
  ISOLINE_UNROLL
  for (uint32_t i = 0; i < 4; ++i) {
    const uint32_t column = column_at(first + i, args.places, args.columns);
    if (column == kNoIndex) continue;
    x[i] = load_element(args.x, row, column);
    if (args.column_factors != nullptr) x[i] *= load(args.column_factors + column);
  }

  const uint32_t lanes = block_places(kind) / 4;
  const auto size_of = [](float value) { return bits_of(value) & 0x7FFF'FFFFU; };
  for (uint32_t term = 0; term < args.terms; ++term) {
    // Compared as integers, a NaN is the largest. It then reaches the sums through the scale.
    uint32_t size =
        larger(larger(size_of(x[0]), size_of(x[1])), larger(size_of(x[2]), size_of(x[3])));
    if (kind == WeightKind::kInt8) {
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
    std::byte* out = row_of(args.out, row) + term * args.term_stride;
    store_as(out + first, codes);
    if (lane_index() % lanes != 0) continue;
    const uint32_t start =
        args.layout.has_zeros ? 0 - sum : kShifterBits - symmetric_zero(kind) * sum;
    const float scale =
        step + (step - step);  // NOLINT(misc-redundant-expression): NaN if infinite.
    store_as(out + all_places + first / block_places(kind) * sizeof(BlockScale),
             BlockScale{scale, start});
  }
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
  float scale = load_element(record + kCodeBytes, layout.scale_type, index);
  if (matrix.factors != nullptr) scale *= load(matrix.factors + channel);
  if (kind == WeightKind::kE4m3) return widen(DType::kE4m3, bits) * scale;
  if (kind == WeightKind::kFp4) return value_of_fp4(bits & 0xFU) * scale;
  const uint32_t zero =
      layout.has_zeros ? load_as<uint8_t>(record + layout.zeros_at + index) : symmetric_zero(kind);
  const uint32_t code = bits & (kind == WeightKind::kInt8 ? 0xFFU : 0xFU);
  return (static_cast<float>(code) - static_cast<float>(zero)) * scale;
}

ISOLINE_DEVICE void embed(const EmbeddingArgs& args) {
  const uint32_t row = block_x();
  const uint32_t place = block_y() * kElementwiseThreads + thread_index();
  if (row >= load(&args.step->tokens)) return;
  const uint32_t column = column_at(place, args.places, args.columns);
  if (column == kNoIndex) return;
  int32_t token = load(&step_array<TokenInfo>(args.step, &args.step->tokens_at)[row].token);
  if (token < 0) token = larger(load(args.sampled_tokens + ~token), 0);
  const float value = read_weight(args.layout, args.table, token, place);
  const float factor = args.column_factors != nullptr ? load(args.column_factors + column) : 1;
  store_element(args.out, row, column, value * factor);
}

}  // namespace isoline::backends::cuda::kernels
