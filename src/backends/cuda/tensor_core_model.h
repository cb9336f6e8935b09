#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "base/dtype.h"

// What NVIDIA's 16-bit tensor cores compute, to the bit. NVIDIA does not document it; the model is
// that of MMA-Sim (arXiv 2511.10909). The start-up probe and the emulator both use it.
namespace isoline::backends::cuda {

// A tensor core takes some exact products and the sum so far, aligns them to the largest exponent,
// cuts each to some fraction bits, adds them exactly, and rounds towards zero.
struct TensorCoreClass {
  const char* name;
  int products;
  int fraction_bits;
  int least_exponent;  // To which terms are aligned.
};

inline constexpr TensorCoreClass kAmpereClass{"Ampere and Ada", 8, 24, -132};
inline constexpr TensorCoreClass kHopperClass{"Hopper and Blackwell", 16, 25, -133};

// Where the elements of a lane's fragments lie in the m16n8 instructions, which have
// `per_register` elements in each register.
struct Coordinates {
  int row;
  int column;
};
constexpr Coordinates place_in_a(int lane, int element, int per_register) {
  const int reg = element / per_register;
  return {lane / 4 + reg % 2 * 8, (reg / 2 * 4 + lane % 4) * per_register + element % per_register};
}
constexpr Coordinates place_in_b(int lane, int element, int per_register) {
  const int reg = element / per_register;
  return {(reg * 4 + lane % 4) * per_register + element % per_register, lane / 4};
}
constexpr Coordinates place_in_c(int lane, int element) {
  return {lane / 4 + element / 2 * 8, lane % 4 * 2 + element % 2};
}

// A warp's operands of one m16n8k16 instruction, lane by lane.
struct MmaFragments {
  uint16_t a[32][8];
  uint16_t b[32][4];
  float c[32][4];
};

namespace model {

// In doubles, all of this is exact and nothing is subnormal. `unit` is the power of two of the
// leading bit, or of the least normal number; for a zero it is zero.
struct Number {
  double value;
  double unit;
};

inline double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(1023 + exponent) << 52U);
}

inline Number decode(uint32_t bits, uint32_t exponent_bits, uint32_t fraction_bits) {
  const uint32_t all_ones = (1U << exponent_bits) - 1;
  const uint32_t exponent = bits >> fraction_bits & all_ones;
  const uint32_t fraction = bits & ((1U << fraction_bits) - 1);
  const double unit = power_of_two(static_cast<int>(std::max(exponent, 1U) - all_ones / 2));
  double size =
      (exponent != 0 ? unit : 0) + fraction * unit * power_of_two(-static_cast<int>(fraction_bits));
  if (exponent == all_ones) size = fraction != 0 ? NAN : INFINITY;
  return {(bits >> (exponent_bits + fraction_bits) & 1U) != 0 ? -size : size, size == 0 ? 0 : unit};
}

inline float round_towards_zero(double x) {
  if (std::isnan(x)) return std::bit_cast<float>(0x7FFF'FFFFU);
  const uint32_t sign = x < 0 ? 0x8000'0000U : 0;
  const double size = std::abs(x);
  uint32_t bits = 0x7F80'0000U;
  if (size < 0x1p-126) {
    bits = static_cast<uint32_t>(size * 0x1p149);
  } else if (size < 0x1p128) {
    bits = static_cast<uint32_t>((std::bit_cast<uint64_t>(size) >> 29U) - (uint64_t{896} << 23U));
  }
  return std::bit_cast<float>(bits == 0 ? 0 : sign | bits);
}

// The columns of B are innermost, so that a compiler can take them in one vector.
struct Operands {
  Number a[16][16];
  double b_values[16][8];
  double b_units[16][8];
};

inline void add_products(const TensorCoreClass& cores, const Operands& in, int row, int first,
                         float (&c)[8]) {
  double sums[8];
  double units[8];
  for (int n = 0; n < 8; ++n) {
    const Number before = decode(std::bit_cast<uint32_t>(c[n]), 8, 23);
    sums[n] = before.value;
    units[n] = std::max(before.unit, power_of_two(cores.least_exponent));
  }
  for (int k = first; k < first + cores.products; ++k) {
    for (int n = 0; n < 8; ++n) units[n] = std::max(units[n], in.a[row][k].unit * in.b_units[k][n]);
  }
  double scales[8];
  for (int n = 0; n < 8; ++n) {
    scales[n] = power_of_two(cores.fraction_bits) / units[n];
    sums[n] = std::trunc(sums[n] * scales[n]);
  }
  for (int k = first; k < first + cores.products; ++k) {
    for (int n = 0; n < 8; ++n) {
      sums[n] += std::trunc(in.a[row][k].value * in.b_values[k][n] * scales[n]);
    }
  }
  for (int n = 0; n < 8; ++n) c[n] = round_towards_zero(sums[n] / scales[n]);
}

}  // namespace model

// c += a * b, for BF16 or F16.
inline void multiply_as_tensor_cores(const TensorCoreClass& cores, DType type, MmaFragments& warp) {
  const auto decode = [type](uint16_t bits) {
    return type == DType::kBf16 ? model::decode(bits, 8, 7) : model::decode(bits, 5, 10);
  };
  model::Operands in;
  float c[16][8];
  for (int lane = 0; lane < 32; ++lane) {
    for (int e = 0; e < 8; ++e) {
      const auto [row, k] = place_in_a(lane, e, 2);
      in.a[row][k] = decode(warp.a[lane][e]);
    }
    for (int e = 0; e < 4; ++e) {
      const auto [k, n] = place_in_b(lane, e, 2);
      const model::Number b = decode(warp.b[lane][e]);
      in.b_values[k][n] = b.value;
      in.b_units[k][n] = b.unit;
      c[place_in_c(lane, e).row][place_in_c(lane, e).column] = warp.c[lane][e];
    }
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; k += cores.products) model::add_products(cores, in, row, k, c[row]);
  }
  for (int i = 0; i < 32 * 4; ++i) {
    warp.c[i / 4][i % 4] = c[place_in_c(i / 4, i % 4).row][place_in_c(i / 4, i % 4).column];
  }
}

}  // namespace isoline::backends::cuda
