#include "checkpoint/quantization.h"

#include <array>
#include <numeric>

#include "base/float8.h"
#include "checkpoint/rotation.h"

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
    if (code == Code::kIq4) values[i] = static_cast<float>(kIq4Levels[i % 16] - 128);
  }
  return values;
}

template <Code kCode>
constexpr Values kValues = values_of(kCode);

const Values& table_of(Code code) {
  switch (code) {
    case Code::kE2m1: return kValues<Code::kE2m1>;
    case Code::kE4m3: return kValues<Code::kE4m3>;
    case Code::kIq4: return kValues<Code::kIq4>;
    default: return kValues<Code::kUint8>;
  }
}

float of_group(const Quantization& format, const Matrix& stored, const std::vector<uint8_t>& subs,
               size_t row, size_t group) {
  const float shared = stored.row(row)[group / format.groups_per_scale];
  if (!format.has_sub_scales()) return shared;
  const size_t groups = subs.size() / stored.rows();
  return shared * static_cast<float>(subs[row * groups + group] - kSubScaleZero);
}

}  // namespace

size_t Quantization::row_bytes(size_t columns) const {
  const size_t scale_bytes =
      stored_scales(columns) * size_of(scale_type) + (has_sub_scales() ? groups(columns) : 0);
  return ceil_div(columns * (low_bits_of(code) + high_bits_of(code)), 8) +
         scale_bytes * (has_offsets ? 2 : 1) + (has_zeros ? groups(columns) : 0) +
         (has_factors ? sizeof(float) : 0);
}

std::string Quantization::describe(size_t columns) const {
  if (is_rotated) return "rotated int" + std::to_string(bits_of(code));
  std::string text = code == Code::kIq4 ? "iq" : (is_integer(code) ? "int" : "fp");
  text += std::to_string(bits_of(code));
  if (group < columns) text += " in groups of " + std::to_string(group);
  if (has_zeros) text += " with zero points";
  if (has_offsets) text += " with offsets";
  if (has_sub_scales()) text += has_offsets ? " and sub-scales" : " with sub-scales";
  return text;
}

Quantization rotated_format(Code code) {
  Quantization format{code, kSuperBlock, DType::kBf16};
  format.groups_per_scale = code == Code::kUint4 ? kRotatedGroups : 1;
  format.group /= format.groups_per_scale;
  format.is_rotated = true;
  return format;
}

QuantizedRows QuantizedRows::blank(const Quantization& format, size_t rows, size_t columns) {
  const size_t groups = rows * format.groups(columns);
  QuantizedRows out;
  out.codes.resize(rows * columns);
  out.scales = Matrix(rows, format.stored_scales(columns));
  if (format.has_zeros) out.zeros.resize(groups);
  if (format.has_factors) out.factors.resize(rows);
  if (format.has_offsets) out.offsets = out.scales;
  if (format.has_sub_scales()) out.sub_scales.resize(groups);
  if (format.has_offsets) out.sub_offsets = out.sub_scales;
  return out;
}

float QuantizedRows::scale_of(const Quantization& format, size_t row, size_t group) const {
  return of_group(format, scales, sub_scales, row, group) *
         (format.has_factors ? factors[row] : 1) / divisor;
}

float QuantizedRows::offset_of(const Quantization& format, size_t row, size_t group) const {
  return of_group(format, offsets, sub_offsets, row, group);
}

std::vector<size_t> consecutive_rows(size_t first, size_t count) {
  std::vector<size_t> rows(count);
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

Matrix dequantize(const Quantization& format, const QuantizedRows& rows) {
  const size_t count = rows.scales.rows();
  const size_t columns = rows.codes.size() / count;
  const size_t groups = format.groups(columns);
  const Values& values = table_of(format.code);
  Matrix matrix(count, columns);
  std::vector<float> scales(groups);
  std::vector<float> offsets(groups);
  std::vector<float> zeros(groups, format.has_offsets ? 0 : middle_of(format.code));
  for (size_t n = 0; n < count; ++n) {
    for (size_t g = 0; g < groups; ++g) {
      scales[g] = rows.scale_of(format, n, g);
      if (format.has_offsets) offsets[g] = rows.offset_of(format, n, g);
      if (format.has_zeros) zeros[g] = rows.zeros[n * groups + g];
    }
    const std::span<float> out = matrix.row(n);
    const uint8_t* codes = &rows.codes[n * columns];
    const size_t run = format.reordering ? 1 : format.group;
    for (size_t first = 0; first < columns; first += run) {
      const size_t g = format.group_of(first);
      const float zero = zeros[g];
      const float scale = scales[g];
      const float offset = offsets[g];
      const size_t end = first + std::min(run, columns - first);
      for (size_t k = first; k < end; ++k) out[k] = (values[codes[k]] - zero) * scale - offset;
    }
    if (format.is_rotated) unrotate(out);
    if (!format.column_factors) continue;
    const std::vector<float>& factors = format.column_factors->get();
    for (size_t k = 0; k < columns; ++k) out[k] *= factors[k];
  }
  return matrix;
}

}  // namespace isoline::checkpoint
