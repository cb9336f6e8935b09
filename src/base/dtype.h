#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace isoline {

// E8M0 is a power of two, and only MXFP4's scales have that type. Only a KV cache has int8, whose
// values are codes that want a scale.
enum class DType : uint8_t { kF32, kF16, kBf16, kE4m3, kE5m2, kE8m0, kInt8 };

enum class Bf16 : uint16_t {};
enum class F16 : uint16_t {};

constexpr bool is_float8(DType dtype) { return dtype == DType::kE4m3 || dtype == DType::kE5m2; }

constexpr size_t size_of(DType dtype) {
  if (is_float8(dtype) || dtype == DType::kE8m0 || dtype == DType::kInt8) return 1;
  return dtype == DType::kF32 ? 4 : 2;
}

constexpr bool is_8_bit(DType dtype) { return size_of(dtype) == 1; }

// As configs, --dtype and --kv-cache-dtype spell it.
std::string_view name_of(DType dtype);

inline float to_float(Bf16 value) {
  return std::bit_cast<float>(static_cast<uint32_t>(value) << 16U);
}
float to_float(F16 value);

inline constexpr uint32_t kSmallestE8m0Bits = 1U << 22U;  // 2^-127, which is subnormal.
inline float from_e8m0(uint8_t code) {
  return std::bit_cast<float>(code == 0 ? kSmallestE8m0Bits : uint32_t{code} << 23U);
}

// Both round to nearest, ties to even, and keep a NaN a NaN.
inline Bf16 to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFF'FFFFU) > 0x7F80'0000U) return static_cast<Bf16>((bits >> 16U) | 0x40U);
  return static_cast<Bf16>((bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U);
}
F16 to_f16(float value);

// The nearest value that `dtype` holds. E8M0 rounds down.
float round_to(DType dtype, float value);

// Convert between floats and as many stored values of `dtype`, at any alignment.
void widen(DType dtype, const std::byte* stored, std::span<float> values);
void narrow(std::span<const float> values, DType dtype, std::byte* stored);

}  // namespace isoline
