#pragma once

#include "backends/cpu/kernels/float8.h"

// Kernels that work on one row. A row's tail goes through the same vector code as its body.
namespace isoline::backends::cpu::ISOLINE_ISA {

inline void encode(const float* x, size_t count, float scale, Destination out) {
  if (out.encoding == Encoding::kE4m3) return encode_float8<E4m3>(x, count, scale, out.data);
  if (out.encoding == Encoding::kE5m2) return encode_float8<E5m2>(x, count, scale, out.data);
  for (size_t i = 0; i < count; i += kLanes) {
    store(load(x + i, count - i) * splat(scale), out, i, count - i);
  }
}

inline void rms_norm(const float* x, const float* weight, size_t count, float epsilon,
                     Destination out) {
  Sum squares;
  for (size_t i = 0; i < count; i += kLanes) {
    const Floats value = load(x + i, count - i);
    squares.add(i, value * value);
  }
  const float mean = squares.total() / static_cast<float>(count);
  const Floats scale = splat(1 / __builtin_sqrtf(mean + epsilon));
  for (size_t i = 0; i < count; i += kLanes) {
    store(load(x + i, count - i) * scale * load(weight + i, count - i), out, i, count - i);
  }
}

inline void layer_norm(const float* x, const float* weight, const float* bias, size_t count,
                       float epsilon, Destination out) {
  Sum total;
  for (size_t i = 0; i < count; i += kLanes) total.add(i, load(x + i, count - i));
  const float mean = total.total() / static_cast<float>(count);
  const auto centred = [&](size_t i) { return load(x + i, count - i, mean) - splat(mean); };
  Sum squares;
  for (size_t i = 0; i < count; i += kLanes) squares.add(i, centred(i) * centred(i));
  const float variance = squares.total() / static_cast<float>(count);
  const Floats scale = splat(1 / __builtin_sqrtf(variance + epsilon));
  for (size_t i = 0; i < count; i += kLanes) {
    const size_t left = count - i;
    store(fma(centred(i) * scale, load(weight + i, left), load(bias + i, left)), out, i, left);
  }
}

inline void gate(Gate kind, const float* gates, const float* x, size_t count, Destination out) {
  const auto multiply_by = [&](const auto& factor) {
    for (size_t i = 0; i < count; i += kLanes) {
      store(load(x + i, count - i) * factor(i), out, i, count - i);
    }
  };
  if (kind == Gate::kOneSigmoid) {
    multiply_by([factor = sigmoid(splat(*gates))](size_t /*i*/) { return factor; });
  } else if (kind == Gate::kSigmoid) {
    multiply_by([&](size_t i) { return sigmoid(load(gates + i, count - i)); });
  } else {
    multiply_by([&](size_t i) { return silu(load(gates + i, count - i)); });
  }
}

inline void add(const float* a, const float* b, float scale, size_t count, Destination out) {
  for (size_t i = 0; i < count; i += kLanes) {
    store(fma(load(b + i, count - i), splat(scale), load(a + i, count - i)), out, i, count - i);
  }
}

inline void rotate(const float* x, const float* cos, const float* sin, size_t half, float* out) {
  for (size_t i = 0; i < half; i += kLanes) {
    const size_t left = half - i;
    const Floats a = load(x + i, left);
    const Floats b = load(x + half + i, left);
    const Floats c = load(cos + i, left);
    const Floats s = load(sin + i, left);
    store(fma(a, c, -(b * s)), out + i, left);
    store(fma(b, c, a * s), out + half + i, left);
  }
}

inline bool all_finite(const float* x, size_t count) {
  Words seen{};  // The top bit is set once an exponent of all ones has carried into it.
  for (size_t i = 0; i < count; i += kLanes) {
    seen |= (bits_of(load(x + i, count - i)) & 0x7F80'0000U) + 0x0080'0000U;
  }
  uint32_t any = 0;
  for (size_t lane = 0; lane < kLanes; ++lane) any |= seen[lane];
  return (any >> 31U) == 0;
}

// Passes over a NaN, which the exponential that follows will carry on.
inline float maximum(const float* x, size_t count) {
  Floats best = splat(-kInfinity);
  for (size_t i = 0; i < count; i += kLanes) {
    const Floats value = load(x + i, count - i, -kInfinity);
    best = value > best ? value : best;
  }
  float result = best[0];
#pragma GCC unroll 16
  for (size_t lane = 1; lane < kLanes; ++lane) result = best[lane] > result ? best[lane] : result;
  return result;
}

inline float exponentiate(const float* x, size_t count, float max, float scale, Destination out) {
  Sum sum;
  for (size_t i = 0; i < count; i += kLanes) {
    const Floats power = (load(x + i, count - i, -kInfinity) - splat(max)) * splat(scale);
    sum.add(i, store(exp(power), out, i, count - i));
  }
  return sum.total();
}

inline void merge(Softmax part, const float* part_values, size_t count, Softmax& total,
                  float* total_values) {
  if (part.sum == 0) return;
  if (total.sum == 0) {
    total = part;
    __builtin_memcpy(total_values, part_values, count * sizeof(float));
    return;
  }
  const float max = part.max > total.max ? part.max : total.max;
  const Floats kept = exp(splat(total.max - max));
  const Floats added = exp(splat(part.max - max));
  total = {max, fma(splat(part.sum), added, splat(total.sum) * kept)[0]};
  for (size_t i = 0; i < count; i += kLanes) {
    const size_t left = count - i;
    store(fma(load(part_values + i, left), added, load(total_values + i, left) * kept),
          total_values + i, left);
  }
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
