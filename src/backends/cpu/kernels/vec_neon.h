#pragma once

#include <arm_neon.h>

#include <cstddef>

#include "base/dtype.h"

// BFDOT is left out: it rounds differently from two fused multiply-adds.
namespace isoline::backends::cpu::ISOLINE_ISA {

inline constexpr size_t kLanes = 4;
inline constexpr size_t kAccumulators = 24;
using Floats = float __attribute__((vector_size(16)));

inline Floats splat(float x) { return vdupq_n_f32(x); }
inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

inline Floats load(const F16* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(reinterpret_cast<const uint16_t*>(from))));
}

inline void store(Floats x, F16* to) {
  vst1_u16(reinterpret_cast<uint16_t*>(to), vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
