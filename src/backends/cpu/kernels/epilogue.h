#pragma once

#include "backends/cpu/kernels/prefetch.h"

// What becomes of a matmul's sums.
namespace isoline::backends::cpu::ISOLINE_ISA {

inline void add_scaled(const ScaledSums& scaled) {
  const ScaledSums s = scaled;  // A copy, which the stores below cannot alias.
  for (size_t row = 0; row < s.rows; ++row) {
    const float* parts = s.parts + row * s.parts_per_row * kPanelWidth;
    float* sums = s.sums + row * kPanelWidth;
    for (size_t i = 0; i < kPanelWidth; i += kLanes) {
      Floats y = load(parts + i);
      for (size_t part = 1; part < s.parts_per_row; ++part)
        y += load(parts + part * kPanelWidth + i);
      if (s.scales != nullptr) y *= load(s.scales + i);
      store(s.accumulate ? y + load(sums + i) : y, sums + i);
    }
  }
}

template <size_t kCount>
[[gnu::always_inline]] inline void add_to(Floats (&x)[kCount], const float* terms) {
  each<kCount>([&](size_t v) { x[v] += load(terms + v * kLanes); });
}

template <size_t kCount>
[[gnu::always_inline]] inline void activate_all(ActivationFn fn, Floats (&x)[kCount]) {
  if (fn == ActivationFn::kIdentity) return;
  if (fn == ActivationFn::kSilu) return silu_all(x);
  each<kCount>([&](size_t v) { x[v] = activate(fn, x[v]); });
}

// Finishes kCount vectors of a row, from `channel` on.
template <size_t kCount>
[[gnu::always_inline]] inline void finish_vectors(const Epilogue& e, size_t row, size_t channel) {
  const size_t start = row * kPanelWidth + channel;
  Floats y[kCount];
  each<kCount>([&](size_t v) { y[v] = load(e.sums + start + v * kLanes); });
  if (e.bias != nullptr) add_to(y, e.bias + channel);
  if (e.gate == nullptr) {
    activate_all(e.activation_fn, y);
  } else {
    Floats gate[kCount];
    each<kCount>([&](size_t v) { gate[v] = load(e.gate + start + v * kLanes); });
    if (e.gate_bias != nullptr) add_to(gate, e.gate_bias + channel);
    activate_all(e.activation_fn, gate);
    each<kCount>([&](size_t v) { y[v] *= gate[v]; });
  }
  if (e.residual != nullptr) add_to(y, e.residual + row * e.residual_stride + channel);
  std::byte* out = e.out.data + row * e.out_stride;
  each<kCount>([&](size_t v) { store(y[v], {out, e.out.encoding}, channel + v * kLanes, kLanes); });
}

[[gnu::flatten]] inline void finish(const Epilogue& epilogue) {
  // Each row is in another page, where the processor would not look ahead by itself.
  constexpr size_t kRowsAhead = 8;
  constexpr size_t kTogether = 4;
  const Epilogue e = epilogue;  // A copy, which the stores below cannot alias.
  const size_t out_bytes = kPanelWidth * (e.out.encoding == Encoding::kBf16 ? 2 : 4);
  for (size_t row = 0; row < e.rows; ++row) {
    for (size_t at = 0; row + kRowsAhead < e.rows && at < out_bytes; at += kCacheLine) {
      __builtin_prefetch(e.out.data + (row + kRowsAhead) * e.out_stride + at, 1);
      if (e.residual == nullptr) continue;
      __builtin_prefetch(e.residual + (row + kRowsAhead) * e.residual_stride + at / 4);
    }
    for (size_t channel = 0; channel < kPanelWidth; channel += kTogether * kLanes) {
      finish_vectors<kTogether>(e, row, channel);
    }
  }
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
