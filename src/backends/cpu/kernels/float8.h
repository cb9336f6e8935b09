#pragma once

#include "backends/cpu/kernels/vec.h"
#include "base/float8.h"

// FP8 needs no hardware support: its bits are moved to where float16 has them.
namespace isoline::backends::cpu::ISOLINE_ISA {

// Elements of a panel.
enum class E4m3 : uint8_t {};
enum class E5m2 : uint8_t {};

template <typename T>
concept Float8 = std::is_same_v<T, E4m3> || std::is_same_v<T, E5m2>;

template <Float8 T>
inline constexpr DType kTypeOf = std::is_same_v<T, E4m3> ? DType::kE4m3 : DType::kE5m2;
template <Float8 T>
inline constexpr Float8Format kFormatOf = std::is_same_v<T, E4m3> ? kE4m3Format : kE5m2Format;

// The odd or the even elements of a vector's worth of pairs, over their gain.
template <Float8 T>
[[gnu::always_inline]] inline Shorts as_float16(const T* pairs, bool odd) {
  using SignedShorts = int16_t __attribute__((vector_size(sizeof(Shorts))));
  auto bits = load_raw<Shorts>(pairs);
  if (!odd) bits <<= 8U;
  if constexpr (std::is_same_v<T, E5m2>) return odd ? bits & 0xFF00U : bits;
  // Into the exponent's low four bits, where subnormals keep their meaning.
  return reinterpret_cast<Shorts>(reinterpret_cast<SignedShorts>(bits) >> 1) & 0xBF80U;
}

// Decodes vector `index` to floats. Neighbouring vectors share all but the last step.
template <Float8 T>
[[gnu::always_inline]] inline Floats decode(const T* pairs, size_t index, bool odd) {
  const Shorts bits = as_float16(pairs + index / 2 * sizeof(Shorts), odd);
  F16 halves[2 * kLanes];
  __builtin_memcpy(halves, &bits, sizeof halves);
  return load(halves + index % 2 * kLanes);
}

// The high and the low byte of each magnitude as a BF16, over its gain.
struct Bf16Table {
  alignas(64) uint8_t high[128];
  alignas(64) uint8_t low[128];
};

template <Float8 T>
inline constexpr Bf16Table kBf16Table = [] {
  Bf16Table table{};
  for (uint8_t code = 0; code < 128; ++code) {
    constexpr Float8Format kUnbounded{kFormatOf<T>.mantissa_bits, kFormatOf<T>.bias, kInfinity};
    auto bits = __builtin_bit_cast(uint32_t, from_float8<kUnbounded>(code) / gain_of(kTypeOf<T>));
    if (std::is_same_v<T, E5m2> && code >= 0x7C) bits |= 0x7F80'0000U;
    table.high[code] = static_cast<uint8_t>(bits >> 24U);
    table.low[code] = static_cast<uint8_t>(bits >> 16U);
  }
  return table;
}();

// Vector `index` of pairs as BF16 pairs, which hold them exactly.
template <Float8 T>
[[gnu::always_inline]] inline Words decode_to_bf16(const T* pairs, size_t index) {
#if defined(ISOLINE_HAS_BF16_DOT)
  return look_up_halves(load_raw<Words>(pairs + index / 2 * sizeof(Words)), kBf16Table<T>.high,
                        kBf16Table<T>.low, index % 2);
#else
  return (bits_of(decode(pairs, index, true)) & 0xFFFF'0000U) |
         bits_of(decode(pairs, index, false)) >> 16U;
#endif
}

// As to_float8 does.
template <Float8 T>
void encode_float8(const float* x, size_t count, float scale, std::byte* out) {
  constexpr Float8Format kFormat = kFormatOf<T>;
  constexpr uint32_t kDropped = 23 - kFormat.mantissa_bits;
  constexpr uint32_t kSmallestNormal = (128 - kFormat.bias) << 23U;
  const Words max = bits_of(splat(kFormat.max));
  const Words shifter = Words{} + (kSmallestNormal + (kDropped << 23U));
  for (size_t i = 0; i < count; i += kLanes) {
    const Words bits = bits_of(load(x + i, count - i) * splat(scale));
    const Words magnitude = bits & 0x7FFF'FFFFU;
    const Words held = magnitude < max ? magnitude : max;
    const Words subnormal = bits_of(floats_of(held) + floats_of(shifter)) - shifter;
    const Words half = (1U << (kDropped - 1)) - 1 + ((held >> kDropped) & 1U);
    const Words normal = (held - ((127 - kFormat.bias) << 23U) + half) >> kDropped;
    Words code = held < kSmallestNormal ? subnormal : normal;
    code = magnitude >= 0x7F80'0000U ? Words{} + kFloat8Nan : code;
    const LaneBytes bytes = low_bytes(code | ((bits >> 24U) & 0x80U));
    if (count - i >= kLanes) [[likely]] {
      __builtin_memcpy(out + i, &bytes, kLanes);
    } else {
      __builtin_memcpy(out + i, &bytes, count - i);
    }
  }
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
