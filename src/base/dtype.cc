#include "base/dtype.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/float8.h"

namespace isoline {
namespace {

constexpr uint32_t kF32Infinity = 0x7F80'0000U;
constexpr uint32_t kF16Infinity = 0x7C00U;
constexpr uint32_t kF16SmallestNormal = 0x0400U;
constexpr uint32_t kExtraMantissaBits = 13;
constexpr uint32_t kExtraBias = (127U - 15U) << 23U;

template <typename Stored, float (*kWiden)(Stored) = to_float>
void widen_as(const std::byte* stored, std::span<float> values) {
  for (size_t i = 0; i < values.size(); ++i) {
    Stored value{};
    std::memcpy(&value, stored + i * sizeof value, sizeof value);
    values[i] = kWiden(value);
  }
}

template <auto kRound>
void narrow_with(std::span<const float> values, std::byte* stored) {
  for (size_t i = 0; i < values.size(); ++i) {
    const auto value = kRound(values[i]);
    std::memcpy(stored + i * sizeof value, &value, sizeof value);
  }
}

uint8_t to_e8m0(float value) { return static_cast<uint8_t>(std::bit_cast<uint32_t>(value) >> 23U); }

int8_t to_int8(float value) {
  return static_cast<int8_t>(std::lrint(std::clamp(value, -127.0F, 127.0F)));
}
float from_int8(int8_t code) { return code; }

}  // namespace

std::string_view name_of(DType dtype) {
  constexpr std::array kNames{"float32",  "float16", "bfloat16", "fp8_e4m3",
                              "fp8_e5m2", "e8m0",    "int8"};
  return kNames[static_cast<size_t>(dtype)];
}

float to_float(F16 value) {
  const auto bits = static_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFU;
  uint32_t wide = (magnitude << kExtraMantissaBits) + kExtraBias;
  if (magnitude >= kF16Infinity) wide |= kF32Infinity;
  if (magnitude < kF16SmallestNormal) {
    wide = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  }
  return std::bit_cast<float>(wide | ((bits & 0x8000U) << 16U));
}

F16 to_f16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 16U) & 0x8000U;
  const uint32_t magnitude = bits & 0x7FFF'FFFFU;
  const auto size = std::bit_cast<float>(magnitude);
  if (magnitude > kF32Infinity) return static_cast<F16>(sign | kF16Infinity | 0x200U);
  if (size >= 65520.0F) return static_cast<F16>(sign | kF16Infinity);
  if (size < 0x1p-14F) {
    // Floats near one half are spaced as float16's subnormals are, so the addition rounds for us.
    const uint32_t steps = std::bit_cast<uint32_t>(size + 0.5F) - std::bit_cast<uint32_t>(0.5F);
    return static_cast<F16>(sign | steps);
  }
  const uint32_t odd = (magnitude >> kExtraMantissaBits) & 1U;
  return static_cast<F16>(sign | ((magnitude - kExtraBias + 0xFFFU + odd) >> kExtraMantissaBits));
}

float round_to(DType dtype, float value) {
  switch (dtype) {
    case DType::kF16: return to_float(to_f16(value));
    case DType::kBf16: return to_float(to_bf16(value));
    case DType::kE4m3: return from_float8<kE4m3Format>(to_float8<kE4m3Format>(value));
    case DType::kE5m2: return from_float8<kE5m2Format>(to_float8<kE5m2Format>(value));
    case DType::kE8m0: return from_e8m0(to_e8m0(value));
    case DType::kInt8: return from_int8(to_int8(value));
    default: return value;
  }
}

void widen(DType dtype, const std::byte* stored, std::span<float> values) {
  switch (dtype) {
    case DType::kF32: std::memcpy(values.data(), stored, values.size_bytes()); break;
    case DType::kF16: widen_as<F16>(stored, values); break;
    case DType::kBf16: widen_as<Bf16>(stored, values); break;
    case DType::kE4m3: widen_as<uint8_t, from_float8<kE4m3Format>>(stored, values); break;
    case DType::kE5m2: widen_as<uint8_t, from_float8<kE5m2Format>>(stored, values); break;
    case DType::kE8m0: widen_as<uint8_t, from_e8m0>(stored, values); break;
    case DType::kInt8: widen_as<int8_t, from_int8>(stored, values); break;
  }
}

void narrow(std::span<const float> values, DType dtype, std::byte* stored) {
  switch (dtype) {
    case DType::kF32: std::memcpy(stored, values.data(), values.size_bytes()); break;
    case DType::kF16: narrow_with<to_f16>(values, stored); break;
    case DType::kBf16: narrow_with<to_bf16>(values, stored); break;
    case DType::kE4m3: narrow_with<to_float8<kE4m3Format>>(values, stored); break;
    case DType::kE5m2: narrow_with<to_float8<kE5m2Format>>(values, stored); break;
    case DType::kE8m0: narrow_with<to_e8m0>(values, stored); break;
    case DType::kInt8: narrow_with<to_int8>(values, stored); break;
  }
}

}  // namespace isoline
