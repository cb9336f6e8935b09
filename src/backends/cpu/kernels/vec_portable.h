#pragma once

#include <cstddef>

#include "base/dtype.h"

namespace isoline::backends::cpu::ISOLINE_ISA {

inline constexpr size_t kLanes = 4;
inline constexpr size_t kAccumulators = 12;
using Floats = float __attribute__((vector_size(16)));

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

}  // namespace isoline::backends::cpu::ISOLINE_ISA
