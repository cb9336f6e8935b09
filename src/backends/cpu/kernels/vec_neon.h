#pragma once

#include <arm_neon.h>

#include <cstddef>

#include "base/dtype.h"

// BFDOT is left out: it rounds differently from two fused multiply-adds.
namespace isoline::backends::cpu::ISOLINE_ISA {

inline constexpr size_t kLanes = 4;
inline constexpr size_t kAccumulators = 24;
using Floats = float __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));
using LaneBytes = uint8_t __attribute__((vector_size(kLanes)));

inline Floats splat(float x) { return vdupq_n_f32(x); }
inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

inline Floats load(const F16* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(reinterpret_cast<const uint16_t*>(from))));
}

inline void store(Floats x, F16* to) {
  vst1_u16(reinterpret_cast<uint16_t*>(to), vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

inline Words load_shorts(const void* from) {
  return vmovl_u16(vld1_u16(static_cast<const uint16_t*>(from)));
}

inline Words load_bytes(const void* from) {
  uint32_t bytes = 0;
  __builtin_memcpy(&bytes, from, sizeof bytes);
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes))));
}

inline LaneBytes low_bytes(Words x) { return __builtin_convertvector(x, LaneBytes); }

inline Words look_up_nibbles(Words indices, const uint8_t* table) {
  return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_u32(indices)));
}

inline constexpr bool kSignedWeights = true;
inline Words dot_bytes(Words w, Words x, Words sum) {
  const int8x16_t a = vreinterpretq_s8_u32(w);
  const int8x16_t b = vreinterpretq_s8_u32(x);
#if defined(__ARM_FEATURE_DOTPROD)
  return vreinterpretq_u32_s32(vdotq_s32(vreinterpretq_s32_u32(sum), a, b));
#else
  // No input is -128, so a pair of products fits 16 bits.
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  return vreinterpretq_u32_s32(vpadalq_s16(vreinterpretq_s32_u32(sum), pairs));
#endif
}

#if defined(__ARM_FEATURE_MATMUL_INT8)
#define ISOLINE_HAS_MATRIX_DOT

// Turns two rows of four sums into two squares of four, or back.
inline void exchange_halves(Words& a, Words& b) {
  const Words low = __builtin_shufflevector(a, b, 0, 1, 4, 5);
  b = __builtin_shufflevector(a, b, 2, 3, 6, 7);
  a = low;
}

// Adds two steps of weights, times eight inputs of each of two rows, to those squares.
inline void dot_squares(Words w0, Words w1, const int8_t* x0, const int8_t* x1, Words& a,
                        Words& b) {
  const int8x16_t x = vcombine_s8(vld1_s8(x0), vld1_s8(x1));
  const auto add = [&](Words sums, Words w) {
    return vreinterpretq_u32_s32(
        vmmlaq_s32(vreinterpretq_s32_u32(sums), x, vreinterpretq_s8_u32(w)));
  };
  a = add(a, vzip1q_u32(w0, w1));
  b = add(b, vzip2q_u32(w0, w1));
}
#endif

}  // namespace isoline::backends::cpu::ISOLINE_ISA
