#include "base/float8.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "base/flush_denormals.h"
#include "support/numbers.h"

namespace isoline {
namespace {

using namespace isoline::test;

// The finite values from code zero up, by the formula of the Open Compute Project's formats.
std::vector<double> sizes_of(DType dtype) {
  const bool e4m3 = dtype == DType::kE4m3;
  const int steps = e4m3 ? 8 : 4;
  std::vector<double> sizes;
  for (int code = 0; code < (e4m3 ? 0x7F : 0x7C); ++code) {
    const double mantissa = (code < steps ? 0 : 1) + static_cast<double>(code % steps) / steps;
    sizes.push_back(std::ldexp(mantissa, std::max(code / steps, 1) - (e4m3 ? 7 : 15)));
  }
  return sizes;
}

size_t nearest_code(const std::vector<double>& sizes, double size) {
  const size_t above = std::ranges::upper_bound(sizes, size) - sizes.begin();
  if (above == sizes.size()) return above - 1;
  const double middle = (sizes[above - 1] + sizes[above]) / 2;
  return size > middle || (size == middle && above % 2 == 0) ? above : above - 1;
}

TEST(Float8, EveryCodeWidensByTheFormula) {
  const FlushDenormals flush;
  for (const DType dtype : kFloat8Types) {
    const std::vector<double> sizes = sizes_of(dtype);
    EXPECT_EQ(sizes.back(), (dtype == DType::kE4m3 ? kE4m3Format : kE5m2Format).max);
    for (size_t code = 0; code < 256; ++code) {
      const float size = code % 128 < sizes.size() ? static_cast<float>(sizes[code % 128]) : kNan;
      ASSERT_EQ(bits_of(value_of(dtype, code)), bits_of(code < 128 ? size : -size)) << code;
    }
  }
}

TEST(Float8, RoundsToTheNearestCodeAndSaturates) {
  const FlushDenormals flush;
  const std::vector<float> values = around_every_float8_tie();
  for (const DType dtype : kFloat8Types) {
    const std::vector<double> sizes = sizes_of(dtype);
    const std::vector<std::byte> codes = stored_as(dtype, values);
    for (size_t i = 0; i < values.size(); ++i) {
      const float x = values[i];
      const size_t size = std::isfinite(x) ? nearest_code(sizes, std::abs(x)) : kFloat8Nan;
      ASSERT_EQ(std::to_integer<size_t>(codes[i]), size + (std::signbit(x) ? 128 : 0)) << x;
    }
  }
}

}  // namespace
}  // namespace isoline
