#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "base/dtype.h"
#include "base/random.h"

namespace isoline::test {

inline constexpr std::array kDTypes{DType::kF32, DType::kF16, DType::kBf16};
inline constexpr std::array kFloat8Types{DType::kE4m3, DType::kE5m2};
inline constexpr float kInf = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// All NaNs count as one: CPUs differ in the sign and payload that they give them.
inline uint32_t bits_of(float value) {
  return std::bit_cast<uint32_t>(std::isnan(value) ? kNan : value);
}

inline std::vector<uint32_t> bits_of(std::span<const float> values) {
  std::vector<uint32_t> bits;
  for (const float value : values) bits.push_back(bits_of(value));
  return bits;
}

inline std::vector<std::byte> stored_as(DType dtype, std::span<const float> values) {
  std::vector<std::byte> stored(values.size() * size_of(dtype));
  narrow(values, dtype, stored.data());
  return stored;
}

inline std::vector<float> rounded_to(DType dtype, std::vector<float> values) {
  widen(dtype, stored_as(dtype, values).data(), values);
  return values;
}

// Of an FP8 code.
inline float value_of(DType dtype, size_t code) {
  const auto stored = static_cast<std::byte>(code);
  float value = 0;
  widen(dtype, &stored, {&value, 1});
  return value;
}

// Every value of either FP8 format and every tie between two, with the floats on each side.
inline std::vector<float> around_every_float8_tie() {
  std::vector<float> values;
  for (uint32_t high = 0; high < 1U << 13U; ++high) {
    for (const uint32_t low : {0U, 1U, 0x7'FFFFU}) {
      values.push_back(std::bit_cast<float>(high << 19U | low));
    }
  }
  return values;
}

// Numbers that depend on the seed alone, on any CPU and with any standard library.
class Numbers {
 public:
  explicit Numbers(uint64_t seed) : random_(seed) {}

  size_t below(size_t limit) { return random_.bits(drawn_++) % limit; }

  std::vector<uint8_t> bytes(size_t count, size_t limit) {
    std::vector<uint8_t> values(count);
    for (uint8_t& value : values) value = static_cast<uint8_t>(below(limit));
    return values;
  }

  // Evenly spread between -reach and reach.
  std::vector<float> ordinary(size_t count, double reach = 1) {
    std::vector<float> values(count);
    for (float& value : values) {
      value = static_cast<float>(reach * (2 * random_.uniform(drawn_++) - 1));
    }
    return values;
  }

  // Of about one magnitude, which may be where products underflow or overflow in some format, with
  // now and then a denormal, a tie in rounding, or a number at the edge of a format.
  std::vector<float> awkward(size_t count) {
    constexpr std::array kReaches{1.0, 1.0, 100.0, 0x1p-14, 0x1p17, 0x1p-62, 0x1p63, 0x1p-124};
    constexpr std::array kEdges{0.0F,      0x1p-149F,   0x1p-127F,       0x1p-25F, 0x1.8p-24F,
                                0x1.01p0F, 0x1.03p0F,   0x1.002p0F,      65504.0F, 65520.0F,
                                86.0F,     0x1.FFp127F, 0x1.FFFFFEp127F, kInf,     kNan};
    std::vector<float> values = ordinary(count, kReaches[below(kReaches.size())]);
    for (size_t edges = below(4); edges > 0; --edges) {
      const float edge = kEdges[below(kEdges.size())];
      float& value = values[below(count)];
      value = std::copysign(edge, value);
    }
    return values;
  }

 private:
  RandomStream random_;
  uint64_t drawn_ = 0;
};

}  // namespace isoline::test
