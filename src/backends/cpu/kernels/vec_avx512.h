#pragma once

#include <immintrin.h>

#include <cstddef>

#include "base/dtype.h"

namespace isoline::backends::cpu::ISOLINE_ISA {

inline constexpr size_t kLanes = 16;
inline constexpr size_t kAccumulators = 24;
using Floats = float __attribute__((vector_size(64)));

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

#if defined(__AVX512BF16__)
#define ISOLINE_HAS_BF16_DOT

// Each lane of `a` and `b` holds a BF16 pair. Equals two fused multiply-adds, odd element first.
inline Floats dot_pairs(Floats a, Floats b, Floats sum) {
  return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
}
#endif

}  // namespace isoline::backends::cpu::ISOLINE_ISA
