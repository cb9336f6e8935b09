#pragma once

#include "backends/cuda/kernels/numbers.h"

// The activation functions of backends/cpu/kernels/vec.h, with the same bits.
namespace isoline::backends::cuda::kernels {

ISOLINE_DEVICE float softplus(float x) {
  const float decay = exp_of(-fabsf(x));
  const float s = decay / (2 + decay);
  float series = 2.0F / 15;
  ISOLINE_UNROLL
  for (int power = 13; power > 0; power -= 2) {
    series = fmaf(series, s * s, 2.0F / static_cast<float>(power));
  }
  return fmaf(series, s, x > 0 ? x : 0);
}

ISOLINE_DEVICE float gelu(float x) {
  const float t = 1 / fmaf(fabsf(x), 0.2316419F, 1);
  float series = fmaf(1.330274429F, t, -1.821255978F);
  series = fmaf(series, t, 1.781477937F);
  series = fmaf(series, t, -0.356563782F);
  series = fmaf(series, t, 0.319381530F);
  const float tail = series * t * 0.39894228F * exp_of(x * x * -0.5F);
  return x * (x < 0 ? tail : 1 - tail);
}

// The functions that are built on the logistic curve share their code.
ISOLINE_DEVICE float activate(ActivationFn fn, float x) {
  if (fn == ActivationFn::kIdentity) return x;
  if (fn == ActivationFn::kGelu) return gelu(x);
  if (fn == ActivationFn::kSignedRoot) {
    const float root = sqrtf(fabsf(x) < kLeastRadicand ? kLeastRadicand : fabsf(x));
    return x == 0 ? x : (x < 0 ? -root : root);
  }
  const bool by_tanh = fn == ActivationFn::kGeluByTanh;
  const bool is_quick = fn == ActivationFn::kQuickGelu;
  const float slope = is_quick ? kQuickGeluSlope : (fn == ActivationFn::kTanh ? 2.0F : 1.0F);
  const float z = x * (by_tanh ? fmaf(x * x, 1.5957691F * 0.044715F, 1.5957691F) : slope);
  const float decay = exp_of(-fabsf(z));
  const float numerator = fn == ActivationFn::kSilu ? x : 1;
  const float y = (z < 0 ? numerator * decay : numerator) / (1 + decay);
  if (fn == ActivationFn::kTanh) return fmaf(y, 2, -1);
  return by_tanh || is_quick ? x * y : y;
}

// A division has a branch, which keeps one element's work from overlapping the next one's. For
// every float whose size is in this range, the multiply-adds below give its bits.
inline constexpr float kLeastModerate = 0x1p-20F;
inline constexpr float kMostModerate = 40;

ISOLINE_DEVICE float silu_of_moderate(float x) {
  const float decay = exp_of(-fabsf(x));
  const float dividend = x < 0 ? x * decay : x;
  const float divisor = 1 + decay;
  float inverse = fmaf(fmaf(32.0F / 99, divisor, -16.0F / 11), divisor, 70.0F / 33);
  const float error = fmaf(-divisor, inverse, 1);
  inverse = fmaf(inverse, fmaf(error, error, error), inverse);
  inverse = fmaf(inverse, fmaf(-divisor, inverse, 1), inverse);
  const float quotient = dividend * inverse;
  return fmaf(fmaf(-divisor, quotient, dividend), inverse, quotient);
}

template <uint32_t kCount>
ISOLINE_DEVICE void activate_all(ActivationFn fn, Floats4 (&y)[kCount]) {
  if (fn == ActivationFn::kIdentity) return;
  float least = kMostModerate;
  float most = 0;
  ISOLINE_UNROLL
  for (uint32_t i = 0; i < 4 * kCount; ++i) {
    least = fminf(least, fabsf(y[i / 4][i % 4]));
    most = fmaxf(most, fabsf(y[i / 4][i % 4]));
  }
  if (fn == ActivationFn::kSilu && least >= kLeastModerate && most <= kMostModerate) {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 4 * kCount; ++i) y[i / 4][i % 4] = silu_of_moderate(y[i / 4][i % 4]);
    return;
  }
  // The quads go round, since registers cannot be indexed and the code would be long.
  ISOLINE_NO_UNROLL
  for (uint32_t turn = 0; turn < kCount; ++turn) {
    const Floats4 first = y[0];
    ISOLINE_UNROLL
    for (uint32_t i = 1; i < kCount; ++i) y[i - 1] = y[i];
    ISOLINE_UNROLL
    for (uint32_t e = 0; e < 4; ++e) y[kCount - 1][e] = activate(fn, first[e]);
  }
}

}  // namespace isoline::backends::cuda::kernels
