#include "verify/input_rounding.h"

#include <algorithm>
#include <cmath>

namespace isoline::verify {
namespace {

// Moves one digit of a run from `left` to `kept`.
void take_digit(std::span<const uint32_t> columns, bool pairs_count, std::span<float> left,
                std::span<float> kept) {
  float largest = 0;
  for (const uint32_t column : columns) largest = std::max(largest, std::abs(left[column]));
  for (size_t i = 1; pairs_count && i < columns.size(); i += 2) {
    largest = std::max(largest, std::abs(left[columns[i - 1]] + left[columns[i]]));
  }
  const float step = largest / backends::kLargestInputCode;
  const float inverse =
      largest < backends::kNegligibleInput ? 0 : backends::kLargestInputCode / largest;
  for (const uint32_t column : columns) {
    const float digit = std::rint(left[column] * inverse) * step;
    kept[column] += digit;
    left[column] -= digit;
  }
}

}  // namespace

Matrix round_in_runs(const Matrix& x, const backends::Runs& runs, size_t digits) {
  const auto with_factors = [&](Matrix values, const auto& combine) {
    for (size_t row = 0; runs.factors && row < values.rows(); ++row) {
      std::ranges::transform(values.row(row), runs.factors->get(), values.row(row).begin(),
                             combine);
    }
    return values;
  };
  Matrix left = with_factors(x, std::multiplies());
  Matrix kept(x.rows(), x.columns());
  for (size_t run = 0; run < runs.count(); ++run) {
    std::vector<uint32_t> columns;
    for (size_t i = 0; i < runs.length; ++i)
      columns.push_back(runs.column_at(run * runs.length + i));
    std::erase(columns, backends::Runs::kPadding);
    for (size_t row = 0; row < x.rows(); ++row) {
      for (size_t digit = 0; digit < runs.digits_for(digits); ++digit)
        take_digit(columns, runs.pairs_count, left.row(row), kept.row(row));
    }
  }
  return with_factors(std::move(kept), std::divides());
}

}  // namespace isoline::verify
