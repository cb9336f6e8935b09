#include "base/portable_math.h"

#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>

namespace isoline::portable {
namespace {

constexpr int kTerms = 16;

constexpr auto kInverseFactorial = [] {
  std::array<double, kTerms> table{1.0};
  for (int n = 1; n < kTerms; ++n) table[n] = table[n - 1] / n;
  return table;
}();

// The sum of x^i / (first + i * stride)! over i.
double taylor(double x, int first, int stride) {
  double sum = 0.0;
  for (int n = kTerms - stride + first; n >= 0; n -= stride) sum = sum * x + kInverseFactorial[n];
  return sum;
}

}  // namespace

double exp(double x) {
  // ln 2 in two parts, so that the product of the first with `doublings` is exact.
  constexpr double kLn2High = 0x1.62E42FEp-1;
  constexpr double kLn2Low = 0x1.F473DE6AF278Fp-30;
  const double doublings = std::floor(x * std::numbers::log2e + 0.5);
  const double rest = (x - doublings * kLn2High) - doublings * kLn2Low;
  return std::ldexp(taylor(rest, 0, 1), static_cast<int>(doublings));
}

double log(double x) {
  int exponent = 0;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < std::numbers::sqrt2 / 2) {
    mantissa *= 2;
    --exponent;
  }
  // log(m) = 2 atanh((m - 1) / (m + 1))
  const double ratio = (mantissa - 1) / (mantissa + 1);
  double sum = 0.0;
  for (int n = 21; n > 0; n -= 2) sum = sum * ratio * ratio + 1.0 / n;
  return 2 * ratio * sum + exponent * std::numbers::ln2;
}

SinCos sincos(double angle) {
  // Pi/2 in two parts. The first has 25 bits, so that its product with `quarters` is exact.
  constexpr double kHalfPiHigh = 0x1.921FB5p0;
  constexpr double kHalfPiLow = 0x1.110B4611A6263p-26;
  const double quarters = std::floor(angle * (2 / std::numbers::pi) + 0.5);
  const double rest = (angle - quarters * kHalfPiHigh) - quarters * kHalfPiLow;
  const double sin = rest * taylor(-rest * rest, 1, 2);
  const double cos = taylor(-rest * rest, 0, 2);
  switch (static_cast<int64_t>(quarters) & 3) {
    case 0: return {sin, cos};
    case 1: return {cos, -sin};
    case 2: return {-sin, -cos};
    default: return {-cos, sin};
  }
}

}  // namespace isoline::portable
