#include "verify/activation_quantization.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/rotation.h"

namespace isoline::verify {
namespace {

// Moves one residual term of a block from `left` to `kept`.
void take_term(std::span<const uint32_t> columns, bool limits_pair_sums, std::span<float> left,
               std::span<float> kept) {
  float largest = 0;
  for (const uint32_t column : columns) largest = std::max(largest, std::abs(left[column]));
  for (size_t i = 1; limits_pair_sums && i < columns.size(); i += 2) {
    largest = std::max(largest, std::abs(left[columns[i - 1]] + left[columns[i]]));
  }
  const float step = largest / backends::kLargestInputCode;
  const float inverse =
      largest < backends::kNegligibleInput ? 0 : backends::kLargestInputCode / largest;
  for (const uint32_t column : columns) {
    const float term = std::rint(left[column] * inverse) * step;
    kept[column] += term;
    left[column] -= term;
  }
}

}  // namespace

Matrix quantize_in_blocks(const Matrix& x, const backends::QuantBlocks& blocks, size_t terms) {
  const auto with_factors = [&](Matrix values, const auto& combine) {
    for (size_t row = 0; blocks.factors && row < values.rows(); ++row) {
      std::ranges::transform(values.row(row), blocks.factors->get(), values.row(row).begin(),
                             combine);
    }
    return values;
  };
  Matrix left = with_factors(x, std::multiplies());
  Matrix kept(x.rows(), x.columns());
  for (size_t row = 0; row < x.rows(); ++row)
    checkpoint::rotate(left.row(row).first(blocks.rotated_places));
  const size_t length = blocks.per_scale * blocks.length;
  for (size_t first = 0; first < blocks.places; first += length) {
    std::vector<uint32_t> columns;
    for (size_t place = first; place < std::min(first + length, blocks.places); ++place)
      columns.push_back(blocks.column_at(place));
    std::erase(columns, backends::QuantBlocks::kPadding);
    for (size_t row = 0; row < x.rows(); ++row) {
      for (size_t term = 0; term < terms; ++term)
        take_term(columns, blocks.limits_pair_sums, left.row(row), kept.row(row));
    }
  }
  for (size_t row = 0; row < x.rows(); ++row)
    checkpoint::unrotate(kept.row(row).first(blocks.rotated_places));
  return with_factors(std::move(kept), std::divides());
}

}  // namespace isoline::verify
