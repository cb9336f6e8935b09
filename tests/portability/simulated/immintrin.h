#pragma once

// Stands in for the compiler's header, so that the AVX-512 kernels run on any CPU. SIMDe has most
// of the intrinsics; the rest follow Intel's pseudo-code.
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE
#include <simde/x86/avx512.h>

#include <array>
#include <bit>
#include <cmath>

#include "base/dtype.h"
#include "tiles.h"

namespace isoline::test::simulated {

template <typename T>
using Lanes = std::array<T, 16>;

// lane(i) wherever the mask has a bit, and zero elsewhere.
template <typename Vector, typename Lane>
Vector masked(uint16_t mask, const Lane& lane) {
  Lanes<decltype(lane(0))> lanes{};
  for (size_t i = 0; i < lanes.size(); ++i) {
    if ((mask >> i & 1U) != 0) lanes[i] = lane(i);
  }
  return std::bit_cast<Vector>(lanes);
}

template <typename Narrow, typename Vector>
__m512i zero_extend(uint16_t mask, Vector x) {
  const auto lanes = std::bit_cast<Lanes<Narrow>>(x);
  return masked<__m512i>(mask, [&](size_t i) { return uint32_t{lanes[i]}; });
}

inline __m512 from_halves(uint16_t mask, __m256i x) {
  const auto lanes = std::bit_cast<Lanes<F16>>(x);
  return masked<__m512>(mask, [&](size_t i) { return to_float(lanes[i]); });
}

template <int kRounding>
  requires(kRounding == SIMDE_MM_FROUND_TO_NEAREST_INT)
__m256i to_halves(uint16_t mask, __m512 x) {
  return masked<__m256i>(mask, [&](size_t i) { return to_f16(x[i]); });
}

// SIMDe rounds the product here and in the next.
inline __m512 fma(__m512 a, __m512 b, __m512 sum) {
  for (size_t i = 0; i < 16; ++i) sum[i] = std::fma(a[i], b[i], sum[i]);
  return sum;
}

// Flushes denormals, whatever the thread's mode.
inline __m512 dot_pairs(__m512 sum, __m512bh a, __m512bh b) {
  const auto flushed = [](float x) { return std::abs(x) < 0x1p-126F ? std::copysign(0.0F, x) : x; };
  const auto left = std::bit_cast<Lanes<std::array<Bf16, 2>>>(a);
  const auto right = std::bit_cast<Lanes<std::array<Bf16, 2>>>(b);
  for (size_t i = 0; i < left.size(); ++i) {
    for (const size_t half : {1, 0}) {
      sum[i] = flushed(std::fma(flushed(to_float(left[i][half])), flushed(to_float(right[i][half])),
                                flushed(sum[i])));
    }
  }
  return sum;
}

inline auto to_bf16_lanes(__m512 x) {
  uint16_t __attribute__((vector_size(32))) bits{};
  for (size_t i = 0; i < 16; ++i) {
    const float flushed = std::abs(x[i]) < 0x1p-126F ? std::copysign(0.0F, x[i]) : x[i];
    bits[i] = std::bit_cast<uint16_t>(to_bf16(flushed));
  }
  return bits;
}

}  // namespace isoline::test::simulated

// Depending on its version, SIMDe lacks these or gets them wrong.
#undef _mm256_storeu_epi16
#undef _mm512_cvtneps_pbh
#undef _mm512_dpbf16_ps
#undef _mm512_fmadd_ps
#undef _mm512_madd_epi16
#undef _mm512_maskz_cvtepu16_epi32
#undef _mm512_maskz_cvtepu8_epi32
#undef _mm512_maskz_cvtph_ps
#undef _mm512_maskz_cvtps_ph
#define __mmask16 simde__mmask16
#define _mm256_storeu_epi16 simde_mm256_storeu_si256
#define _mm512_cvtneps_pbh test::simulated::to_bf16_lanes
#define _mm512_dpbf16_ps test::simulated::dot_pairs
#define _mm512_fmadd_ps test::simulated::fma
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_maskz_cvtepu16_epi32 test::simulated::zero_extend<uint16_t>
#define _mm512_maskz_cvtepu8_epi32 test::simulated::zero_extend<uint8_t>
#define _mm512_maskz_cvtph_ps test::simulated::from_halves
#define _mm512_maskz_cvtps_ph(mask, x, rounding) test::simulated::to_halves<rounding>(mask, x)

// No register holds such a vector, and the statement only steers the optimizer.
#define asm(...)

// Any earlier, these would make SIMDe use the real instructions.
#if defined(ISOLINE_SIMULATE_VNNI)
#define __AVX512VNNI__ 1
#endif
#if defined(ISOLINE_SIMULATE_BF16)
#define __AVX512BF16__ 1
#endif
#if defined(ISOLINE_SIMULATE_AMX)
#define __AMX_INT8__ 1
#endif
#if defined(ISOLINE_SIMULATE_AMX_BF16)
#define __AMX_BF16__ 1
#endif
