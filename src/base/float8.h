#pragma once

#include <bit>
#include <cstdint>

namespace isoline {

// An 8-bit float. E4M3 has no infinity, and one NaN of each sign; E5M2 is the top byte of a
// float16.
struct Float8Format {
  uint32_t mantissa_bits;
  uint32_t bias;
  float max;
};
inline constexpr Float8Format kE4m3Format{3, 7, 448};
inline constexpr Float8Format kE5m2Format{2, 15, 57344};
inline constexpr uint8_t kFloat8Nan = 0x7F;

// Also for constant expressions, to make tables.
template <Float8Format kFormat>
constexpr float from_float8(uint8_t code) {
  constexpr uint32_t kOne = 1U << kFormat.mantissa_bits;
  const uint32_t magnitude = code & 0x7FU;
  const auto widened = [](uint32_t bits) {
    return std::bit_cast<float>((bits << (23 - kFormat.mantissa_bits)) +
                                ((127 - kFormat.bias) << 23U));
  };
  const float size =
      magnitude < kOne ? widened(magnitude + kOne) - widened(kOne) : widened(magnitude);
  const uint32_t bits = size > kFormat.max ? 0x7FC0'0000U : std::bit_cast<uint32_t>(size);
  return std::bit_cast<float>(bits | (code & 0x80U) << 24U);
}

// To nearest, ties to even. A finite value saturates, and any other becomes NaN.
template <Float8Format kFormat>
constexpr uint8_t to_float8(float value) {
  constexpr uint32_t kDropped = 23 - kFormat.mantissa_bits;
  constexpr uint32_t kSmallestNormal = (128 - kFormat.bias) << 23U;
  constexpr auto kMax = std::bit_cast<uint32_t>(kFormat.max);
  // Floats near this one are spaced as the subnormals are, so adding it rounds for us.
  constexpr uint32_t kShifter = kSmallestNormal + (kDropped << 23U);

  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFF'FFFFU;
  const uint32_t is_large = magnitude > kMax ? ~0U : 0;
  const uint32_t held = (kMax & is_large) | (magnitude & ~is_large);
  const uint32_t subnormal =
      std::bit_cast<uint32_t>(std::bit_cast<float>(held) + std::bit_cast<float>(kShifter)) -
      kShifter;
  const uint32_t half = (1U << (kDropped - 1)) - 1 + ((held >> kDropped) & 1U);
  const uint32_t normal = (held - ((127 - kFormat.bias) << 23U) + half) >> kDropped;
  // Masks rather than branches let the compiler vectorize a loop of these.
  const uint32_t is_small = held < kSmallestNormal ? ~0U : 0;
  const uint32_t nan = magnitude >= 0x7F80'0000U ? kFloat8Nan : 0;
  return static_cast<uint8_t>((subnormal & is_small) | (normal & ~is_small) | nan |
                              ((bits >> 24U) & 0x80U));
}

}  // namespace isoline
