#include "checkpoint/quantization.h"

#include <array>
#include <numeric>

#include "base/float8.h"

namespace isoline::checkpoint {
namespace {

using Values = std::array<float, 256>;

constexpr Values values_of(Code code) {
  constexpr std::array kE2m1{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  Values values{};
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>(i);
    if (code == Code::kE4m3) values[i] = from_float8<kE4m3Format>(static_cast<uint8_t>(i));
    if (code == Code::kE2m1) values[i] = i % 16 < 8 ? kE2m1[i % 8] : -kE2m1[i % 8];
  }
  return values;
}

constexpr std::array kValues{values_of(Code::kUint8), values_of(Code::kUint4),
                             values_of(Code::kE2m1), values_of(Code::kE4m3)};

}  // namespace

size_t Quantization::row_bytes(size_t columns) const {
  return ceil_div(columns * bits_of(code), 8) +
         groups(columns) * (size_of(scale_type) + (has_zeros ? 1 : 0)) +
         (has_factors ? sizeof(float) : 0);
}

std::string Quantization::describe(size_t columns) const {
  constexpr std::array kNames{"int8", "int4", "fp4", "fp8"};
  std::string text = kNames[static_cast<size_t>(code)];
  if (group < columns) text += " in groups of " + std::to_string(group);
  if (has_zeros) text += " with zero points";
  return text;
}

std::vector<size_t> consecutive_rows(size_t first, size_t count) {
  std::vector<size_t> rows(count);
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

Matrix dequantize(const Quantization& format, const QuantizedRows& rows) {
  const size_t count = rows.scales.rows();
  const size_t groups = rows.scales.columns();
  const size_t columns = rows.codes.size() / count;
  const Values& values = kValues[static_cast<size_t>(format.code)];
  std::vector<size_t> group_of(columns);
  for (size_t k = 0; k < columns; ++k) group_of[k] = format.group_of(k);

  Matrix matrix(count, columns);
  std::vector<float> scales(groups);
  std::vector<float> zeros(groups, middle_of(format.code));
  for (size_t n = 0; n < count; ++n) {
    const float factor = format.has_factors ? rows.factors[n] : 1;
    for (size_t g = 0; g < groups; ++g) {
      scales[g] = rows.scales.row(n)[g] * factor / rows.divisor;
      if (format.has_zeros) zeros[g] = rows.zeros[n * groups + g];
    }
    const std::span<float> out = matrix.row(n);
    for (size_t k = 0; k < columns; ++k) {
      out[k] = (values[rows.codes[n * columns + k]] - zeros[group_of[k]]) * scales[group_of[k]];
    }
    if (!format.column_factors) continue;
    const std::vector<float>& factors = format.column_factors->get();
    for (size_t k = 0; k < columns; ++k) out[k] *= factors[k];
  }
  return matrix;
}

}  // namespace isoline::checkpoint
