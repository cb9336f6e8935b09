#include "verify/bounded.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

namespace isoline::verify {

float length_of(std::span<const float> x) {
  const auto square = [](double element) { return element * element; };
  return static_cast<float>(
      std::sqrt(std::transform_reduce(x.begin(), x.end(), 0.0, std::plus(), square)));
}

Bounded Bounded::exact(Matrix value) {
  Matrix error(value.rows(), value.columns());
  return {std::move(value), std::move(error)};
}

Bounded Bounded::recomputed(Matrix value) {
  Bounded result = exact(std::move(value));
  const Matrix& x = result.value;
  for (size_t row = 0; row < x.rows(); ++row) {
    // Where terms cancel, the roundoff is that of the terms.
    const float typical = length_of(x.row(row)) / std::sqrt(static_cast<float>(x.columns()));
    std::ranges::transform(x.row(row), result.error.row(row).begin(), [&](float element) {
      return 4 * kRoundoff * (std::abs(element) + typical);
    });
  }
  return result;
}

void Bounded::round_to(DType dtype) { round_to(dtype, {}, 0); }

void Bounded::round_to(DType dtype, std::span<const float> scales, size_t head_size) {
  if (dtype == DType::kF32) return;
  const bool scaled = is_float8(dtype) && !scales.empty();
  for (size_t i = 0; i < value.values().size(); ++i) {
    const float scale = scaled ? scales[i % value.columns() / head_size] : 1;
    const auto rounded = [&](float x) { return isoline::round_to(dtype, x * (1 / scale)) * scale; };
    float& x = value.values()[i];
    float& slack = error.values()[i];
    const float centre = rounded(x);
    slack = std::max(rounded(x + slack) - centre, centre - rounded(x - slack));
    x = centre;
  }
}

}  // namespace isoline::verify
