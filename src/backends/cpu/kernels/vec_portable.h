#pragma once

#include <cstddef>

#include "base/dtype.h"

namespace isoline::backends::cpu::ISOLINE_ISA {

inline constexpr size_t kLanes = 4;
inline constexpr size_t kAccumulators = 12;
using Floats = float __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));
using LaneBytes = uint8_t __attribute__((vector_size(kLanes)));

inline Floats splat(float x) { return Floats{x, x, x, x}; }

// Correctly rounded even without the hardware, which makes it slow there.
inline Floats fma(Floats a, Floats b, Floats c) {
  for (size_t i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

inline Floats load(const F16* from) {
  return Floats{to_float(from[0]), to_float(from[1]), to_float(from[2]), to_float(from[3])};
}

inline void store(Floats x, F16* to) {
  for (size_t i = 0; i < kLanes; ++i) to[i] = to_f16(x[i]);
}

inline Words load_shorts(const void* from) {
  uint16_t shorts[kLanes];
  __builtin_memcpy(shorts, from, sizeof shorts);
  return Words{shorts[0], shorts[1], shorts[2], shorts[3]};
}

inline Words load_bytes(const void* from) {
  const auto* bytes = static_cast<const uint8_t*>(from);
  return Words{bytes[0], bytes[1], bytes[2], bytes[3]};
}

inline LaneBytes low_bytes(Words x) { return __builtin_convertvector(x, LaneBytes); }

[[gnu::noinline]] inline Words look_up_nibbles(Words indices, const uint8_t* table) {
  uint8_t bytes[sizeof indices];
  __builtin_memcpy(bytes, &indices, sizeof bytes);
  for (uint8_t& byte : bytes) byte = table[byte];
  __builtin_memcpy(&indices, bytes, sizeof bytes);
  return indices;
}

inline constexpr bool kSignedWeights = false;
[[gnu::noinline]] inline Words dot_bytes(Words w, Words x, Words sum) {
  for (uint32_t shift = 0; shift < 32; shift += 8) {
    sum += ((w >> shift) & 0xFFU) * ((((x >> shift) & 0xFFU) ^ 0x80U) - 0x80U);
  }
  return sum;
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
