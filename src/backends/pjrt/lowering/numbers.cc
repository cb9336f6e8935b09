#include "backends/pjrt/lowering/numbers.h"

#include <array>
#include <cmath>
#include <numbers>

#include "base/float8.h"

namespace isoline::backends::pjrt {
namespace {

using enum Element;

constexpr uint32_t kMagnitude = 0x7FFF'FFFF;
constexpr uint32_t kInfinity = 0x7F80'0000;
constexpr uint32_t kNan = 0x7FC0'0000;
constexpr Float8Format kE2m1Format{1, 1, 6};

const Float8Format& format_of(DType dtype) {
  return dtype == DType::kE4m3 ? kE4m3Format : kE5m2Format;
}

// To nearest, ties to even.
Tensor drop_bits(const Tensor& bits, uint32_t count) {
  return (bits + ((bits >> count) & 1) + ((1U << (count - 1)) - 1)) >> count;
}

Tensor encode_small(const Tensor& x, const Float8Format& format) {
  const uint32_t dropped = 23 - format.mantissa_bits;
  const uint32_t smallest_normal = (128 - format.bias) << 23U;
  const uint32_t shifter = smallest_normal + (dropped << 23U);
  const Tensor bits = bitcast(x, kU32);
  const Tensor magnitude = bits & kMagnitude;
  const Tensor held = binary("minimum", magnitude, std::bit_cast<uint32_t>(format.max));
  const Tensor subnormal =
      bitcast(bitcast(held, kF32) + std::bit_cast<float>(shifter), kU32) - shifter;
  const Tensor normal = drop_bits(held - ((127 - format.bias) << 23U), dropped);
  const Tensor finite = select(compare(held, "LT", smallest_normal), subnormal, normal);
  const Tensor size = select(compare(magnitude, "GE", kInfinity), kFloat8Nan, finite);
  return convert(size | ((bits >> 24) & 0x80), kU8);
}

Tensor decode_small(const Tensor& codes, const Float8Format& format, uint32_t sign_bit) {
  const Tensor wide = convert(codes, kU32);
  const Tensor magnitude = wide & ((1U << sign_bit) - 1);
  const Tensor normal =
      bitcast((magnitude << (23 - format.mantissa_bits)) + ((127 - format.bias) << 23U), kF32);
  const Tensor subnormal = convert(bitcast(magnitude, kI32), kF32) *
                           std::ldexp(2.0, -static_cast<int>(format.bias + format.mantissa_bits));
  const Tensor size =
      select(compare(magnitude, "LT", 1U << format.mantissa_bits), subnormal, normal);
  const Tensor bits = select(compare(size, "GT", format.max), kNan, bitcast(size, kU32));
  return bitcast(bits | ((wide >> sign_bit) << 31), kF32);
}

Tensor exp_of_minus(const Tensor& x) { return unary("exponential", unary("negate", x)); }

// Abramowitz and Stegun's 7.1.26, which errs by less than 1.5e-7.
Tensor erf(const Tensor& x) {
  constexpr std::array kCoefficients{-1.453152027, 1.421413741, -0.284496736, 0.254829592};
  const Tensor t = 1 / (1 + 0.3275911 * unary("abs", x));
  Tensor series = 1.061405429 * t;
  for (const double coefficient : kCoefficients) series = (series + coefficient) * t;
  const Tensor size = 1 - series * exp_of_minus(x * x);
  return select(compare(x, "LT", 0), unary("negate", size), size);
}

}  // namespace

Element storage_of(DType dtype) {
  if (is_float8(dtype)) return kU8;
  return dtype == DType::kF32 ? kF32 : kU16;
}

Tensor encode(const Tensor& x, DType dtype) {
  if (dtype == DType::kF32) return x;
  if (dtype == DType::kF16) return bitcast(convert(x, kF16), kU16);
  if (is_float8(dtype)) return encode_small(x, format_of(dtype));
  const Tensor bits = bitcast(x, kU32);
  return convert(
      select(compare(bits & kMagnitude, "GT", kInfinity), kNan >> 16U, drop_bits(bits, 16)), kU16);
}

Tensor decode(const Tensor& bits, DType dtype) {
  if (dtype == DType::kF32) return bits;
  if (dtype == DType::kF16) return convert(bitcast(bits, kF16), kF32);
  if (is_float8(dtype)) return decode_small(bits, format_of(dtype), 7);
  return bitcast(convert(bits, kU32) << 16, kF32);
}

Tensor decode(const Tensor& codes, checkpoint::Code code) {
  if (is_integer(code)) return convert(codes, kF32);
  return code == checkpoint::Code::kE2m1 ? decode_small(codes, kE2m1Format, 3)
                                         : decode(codes, DType::kE4m3);
}

Tensor to_integers(const Tensor& x) {
  constexpr float kShifter = 0x1p23F;  // Adding it leaves the number in the low bits.
  return bitcast(x + kShifter, kI32) - std::bit_cast<int32_t>(kShifter);
}

Tensor sigmoid(const Tensor& x) { return 1 / (1 + exp_of_minus(x)); }

Tensor silu(const Tensor& x) { return x / (1 + exp_of_minus(x)); }

Tensor gelu(const Tensor& x, bool by_tanh) {
  if (!by_tanh) return x * (0.5 + 0.5 * erf(x * (1 / std::numbers::sqrt2)));
  return x * sigmoid(2 * std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x));
}

Tensor softplus(const Tensor& x) {
  return binary("maximum", x, 0) + unary("log_plus_one", exp_of_minus(unary("abs", x)));
}

Tensor softmax(const Tensor& x) {
  const Tensor shares = unary("exponential", x - largest(x, x.rank() - 1));
  return shares / sum(shares, x.rank() - 1);
}

}  // namespace isoline::backends::pjrt
