#pragma once

#include <cmath>
#include <span>

#include "base/dtype.h"
#include "base/matrix.h"

namespace isoline::verify {

inline constexpr float kRoundoff = 0x1p-24F;  // Of float32, relative to the result.

// How far two float32 sums of n terms may differ, relative to the sum of the terms' sizes. The
// errors wander like a random walk; this is seven standard deviations of the widest possible one.
inline float sum_roundoff(size_t n) {
  return kRoundoff * (8 + 4 * std::sqrt(static_cast<float>(n)));
}

// Equal terms all round the same way. This is how far that can take their sum, relative to itself.
inline float steady_roundoff(size_t n) { return kRoundoff * static_cast<float>(n) / 2; }

float length_of(std::span<const float> x);

// The reference's result, and for each element how far from it a correct backend may be.
struct Bounded {
  Matrix value;
  Matrix error;

  static Bounded exact(Matrix value);
  // What the same few elementwise ops give in another order.
  static Bounded recomputed(Matrix value);

  // Most elements come out of this with no error at all: it remains only where a correct backend
  // could round the other way.
  void round_to(DType dtype);
  // Rounds as a cache does that divides each run of `head_size` columns by its scale.
  void round_to(DType dtype, std::span<const float> scales, size_t head_size);
};

}  // namespace isoline::verify
