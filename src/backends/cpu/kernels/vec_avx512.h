#pragma once

#include <immintrin.h>

#include <cstddef>

#include "base/dtype.h"

namespace isoline::backends::cpu::ISOLINE_ISA {

inline constexpr size_t kLanes = 16;
inline constexpr size_t kAccumulators = 24;
using Floats = float __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));
using LaneBytes = uint8_t __attribute__((vector_size(kLanes)));

// The unmasked conversions trip a false warning about uninitialized values in GCC 12.
inline constexpr __mmask16 kAllLanes = 0xFFFF;

inline Floats splat(float x) { return _mm512_set1_ps(x); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline Floats load(const F16* from) {
  return _mm512_maskz_cvtph_ps(kAllLanes, _mm256_loadu_epi16(from));
}

inline void store(Floats x, F16* to) {
  _mm256_storeu_epi16(to, _mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT));
}

inline __m512i raw(Words x) { return reinterpret_cast<__m512i>(x); }
inline Words words(__m512i x) { return reinterpret_cast<Words>(x); }

inline Words load_shorts(const void* from) {
  return words(_mm512_maskz_cvtepu16_epi32(kAllLanes, _mm256_loadu_epi16(from)));
}
inline Words load_bytes(const void* from) {
  return words(_mm512_maskz_cvtepu8_epi32(kAllLanes, _mm_loadu_epi8(from)));
}
inline LaneBytes low_bytes(Words x) { return __builtin_convertvector(x, LaneBytes); }

inline Words look_up_nibbles(Words indices, const uint8_t* table) {
  const __m512i entries = _mm512_maskz_broadcast_i32x4(kAllLanes, _mm_loadu_epi8(table));
  return words(_mm512_shuffle_epi8(entries, raw(indices)));
}

inline constexpr bool kSignedWeights = false;

// Left to itself the compiler regroups or copies a long integer sum, and runs out of registers.
inline Words settled(Words x) {
  asm("" : "+v"(x));
  return x;
}

#if defined(__AVX512VNNI__)

inline Words dot_bytes(Words w, Words x, Words sum) {
  return settled(words(_mm512_dpbusd_epi32(raw(sum), raw(w), raw(x))));
}

#else
#define ISOLINE_HAS_PAIR_DOT

inline Words dot_in_pairs(Words w, Words x, Words pairs) {
  return settled(words(_mm512_add_epi16(raw(pairs), _mm512_maddubs_epi16(raw(w), raw(x)))));
}
inline Words add_pairs(Words pairs, Words factors, Words sum) {
  return settled(sum + words(_mm512_madd_epi16(raw(pairs), raw(factors))));
}

#endif

#if defined(__AMX_INT8__) || defined(__AMXINT8__)  // As GCC and Clang spell it.
#define ISOLINE_HAS_AMX
#endif
#if defined(__AMX_BF16__) || defined(__AMXBF16__)
#define ISOLINE_HAS_AMX_BF16
#endif

#if defined(__AVX512BF16__)
#define ISOLINE_HAS_BF16_DOT

// Each lane of `a` and `b` holds a BF16 pair. Equals two fused multiply-adds, odd element first.
inline Floats dot_pairs(Floats a, Floats b, Floats sum) {
  return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
}

// To nearest, ties to even. It takes a denormal for zero, as all the other arithmetic does.
inline auto narrow_to_bf16(Floats x) { return _mm512_cvtneps_pbh(x); }

// Widens one half of 64 bytes to 16 bits each. A byte's sign is kept, and its other seven bits pick
// the result's high and low byte from tables of 128.
inline Words look_up_halves(Words bytes, const uint8_t* high, const uint8_t* low, size_t half) {
  // Unpacking works within each 128 bits, so it needs the halves interleaved first.
  const __m512i indices =
      _mm512_maskz_permutexvar_epi64(0xFF, _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), raw(bytes));
  const auto look_up = [&](const uint8_t* table) {
    return _mm512_permutex2var_epi8(_mm512_loadu_si512(table), indices,
                                    _mm512_loadu_si512(table + 64));
  };
  const __m512i highs = raw(words(look_up(high)) | (words(indices) & 0x8080'8080U));
  return words(half == 0 ? _mm512_unpacklo_epi8(look_up(low), highs)
                         : _mm512_unpackhi_epi8(look_up(low), highs));
}
#endif

}  // namespace isoline::backends::cpu::ISOLINE_ISA
