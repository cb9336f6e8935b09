#pragma once

#include <immintrin.h>

#include <cstddef>

#include "base/dtype.h"

namespace isoline::backends::cpu::ISOLINE_ISA {

inline constexpr size_t kLanes = 8;
inline constexpr size_t kAccumulators = 12;
using Floats = float __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
using LaneBytes = uint8_t __attribute__((vector_size(kLanes)));

inline Floats splat(float x) { return _mm256_set1_ps(x); }

// A tile needs all 16 registers, and GCC spills some unless each sum is made to stay in its own.
inline Floats fma(Floats a, Floats b, Floats c) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "xm"(b));
  return c;
}

inline Floats load(const F16* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline void store(Floats x, F16* to) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

inline __m256i raw(Words x) { return reinterpret_cast<__m256i>(x); }
inline Words words(__m256i x) { return reinterpret_cast<Words>(x); }

inline Words load_shorts(const void* from) {
  return words(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}
inline Words load_bytes(const void* from) {
  return words(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
}

inline LaneBytes low_bytes(Words x) {
  const __m256i packed = _mm256_shuffle_epi8(raw(x), _mm256_set1_epi32(0x0C08'0400));
  return reinterpret_cast<LaneBytes>(_mm_cvtsi128_si64(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(packed), _mm256_extracti128_si256(packed, 1))));
}

inline Words look_up_nibbles(Words indices, const uint8_t* table) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), raw(indices)));
}

#define ISOLINE_HAS_PAIR_DOT
inline constexpr bool kSignedWeights = false;

// Left to itself the compiler regroups a long integer sum, and runs out of registers.
inline Words settled(Words x) {
  asm("" : "+x"(x));
  return x;
}

inline Words dot_in_pairs(Words w, Words x, Words pairs) {
  return settled(words(_mm256_add_epi16(raw(pairs), _mm256_maddubs_epi16(raw(w), raw(x)))));
}
inline Words add_pairs(Words pairs, Words factors, Words sum) {
  return settled(sum + words(_mm256_madd_epi16(raw(pairs), raw(factors))));
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
