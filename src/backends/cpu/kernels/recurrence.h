#pragma once

#include "backends/cpu/kernels/prefetch.h"

// The two ops of a Gated DeltaNet layer that carry state. Lanes are channels, so a token's result
// is the same wherever a call begins or ends.
namespace isoline::backends::cpu::ISOLINE_ISA {

inline void convolve(const CausalConvolution& convolution) {
  const CausalConvolution c = convolution;  // A copy, which the stores below cannot alias.
  const size_t kept = c.length - 1;
  const auto input = [&](size_t index) {
    return index < kept ? c.history + index * c.channels : c.x + (index - kept) * c.stride;
  };
  for (size_t row = 0; row < c.rows; ++row) {
    const float* window[kMaxTaps];
    for (size_t tap = 0; tap < c.length; ++tap) window[tap] = input(row + tap);
    for (size_t i = 0; i < c.channels; i += kLanes) {
      Floats sum{};
      for (size_t tap = 0; tap < c.length; ++tap) {
        sum = fma(load(c.taps + tap * c.channels + i), load(window[tap] + i), sum);
      }
      store(silu(sum), c.out + row * c.stride + i);
    }
  }
  for (size_t index = 0; index < kept; ++index) {
    __builtin_memcpy(c.history + index * c.channels, input(c.rows + index),
                     c.channels * sizeof(float));
  }
}

// The columns of a state do not mix, so it is kept as strips of them. One stays in L1 while all the
// tokens pass over it, and two vectors of it are enough to keep the multipliers busy.
inline constexpr size_t kStripVectors = 2;
inline constexpr size_t kStripColumns = kStripVectors * kLanes;
static_assert(kStateColumnUnit % kStripColumns == 0);

inline void recur_in_strip(const Recurrence& r, const float* decays, const float* strengths,
                           float* strip, float* values) {
  const size_t size = r.key_size;
  const uintptr_t next_strip = reinterpret_cast<uintptr_t>(strip + size * kStripColumns);
  Floats recalled[kStripVectors] = {};  // What the state, not yet decayed, holds for the key.
  for (size_t i = 0; i < size; ++i) {
#pragma GCC unroll 2
    for (size_t v = 0; v < kStripVectors; ++v) {
      recalled[v] =
          fma(splat(r.keys[i]), load(strip + i * kStripColumns + v * kLanes), recalled[v]);
    }
  }

  for (size_t token = 0; token < r.tokens; ++token, values += r.stride) {
    const float* query = r.queries + token * size;
    const float* key = r.keys + token * size;
    const float* next_key = token + 1 < r.tokens ? key + size : key;
    const Floats decay = splat(decays[token]);
    Floats change[kStripVectors];
    Floats out[kStripVectors] = {};
#pragma GCC unroll 2
    for (size_t v = 0; v < kStripVectors; ++v) {
      change[v] = fma(-decay, recalled[v], load(values + v * kLanes)) * splat(strengths[token]);
      recalled[v] = Floats{};
    }
    // One pass writes this token, reads it out, and looks up the next.
#pragma GCC unroll 2
    for (size_t i = 0; i < size; ++i) {
      const Floats k = splat(key[i]);
      const Floats q = splat(query[i]);
      const Floats next = splat(next_key[i]);
#pragma GCC unroll 2
      for (size_t v = 0; v < kStripVectors; ++v) {
        const size_t at = i * kStripColumns + v * kLanes;
        if (v * sizeof(Floats) % kCacheLine == 0) prefetch(next_strip + at * sizeof(float));
        const Floats element = fma(k, change[v], load(strip + at) * decay);
        store(element, strip + at);
        out[v] = fma(q, element, out[v]);
        recalled[v] = fma(next, element, recalled[v]);
      }
    }
#pragma GCC unroll 2
    for (size_t v = 0; v < kStripVectors; ++v) store(out[v], values + v * kLanes);
  }
}

inline void recur(const Recurrence& recurrence) {
  const Recurrence r = recurrence;  // A copy, which the stores below cannot alias.
  float decays[kMaxRecurrenceTokens];
  float strengths[kMaxRecurrenceTokens];
  for (size_t i = 0; i < r.tokens; i += kLanes) {
    store(exp(softplus(load(r.steps + i, r.tokens - i)) * splat(-r.rate)), decays + i);
    store(sigmoid(load(r.strengths + i, r.tokens - i)), strengths + i);
  }
  for (size_t column = 0; column < r.columns; column += kStripColumns) {
    recur_in_strip(r, decays, strengths, r.state + column * r.key_size, r.values + column);
  }
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
