#pragma once

#include "backends/cpu/kernels/float8.h"

// Kernels that work on one row. A row's tail goes through the same vector code as its body.
namespace isoline::backends::cpu::ISOLINE_ISA {

[[gnu::flatten]] inline void encode(const float* x, size_t count, float scale, Destination out) {
  if (out.encoding == Encoding::kE4m3) return encode_float8<E4m3>(x, count, scale, out.data);
  if (out.encoding == Encoding::kE5m2) return encode_float8<E5m2>(x, count, scale, out.data);
  fill(out, count, [&](size_t i, size_t left) { return load(x + i, left) * splat(scale); });
}

[[gnu::flatten]] inline void rms_norm(const float* x, const float* weight, size_t count,
                                      float epsilon, Destination out) {
  Sum squares;
  for_each_vector(count, [&](size_t i, size_t left) {
    const Floats value = load(x + i, left);
    squares.add(i, value * value);
  });
  const float mean = squares.total() / static_cast<float>(count);
  const Floats scale = splat(1 / __builtin_sqrtf(mean + epsilon));
  fill(out, count,
       [&](size_t i, size_t left) { return load(x + i, left) * scale * load(weight + i, left); });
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

[[gnu::flatten]] inline void glu(ActivationFn fn, float clamp, float up_offset, const float* gates,
                                 const float* up, size_t count, Destination out) {
  const auto at_most = [](Floats x, Floats limit) {
    return x > limit ? limit : x;
  };  // Keeps a NaN.
  for (size_t i = 0; i < count; i += kLanes) {
    Floats y = activate(fn, at_most(load(gates + i, count - i), splat(clamp)));
    if (up != nullptr) {
      y *=
          splat(up_offset) - at_most(-at_most(load(up + i, count - i), splat(clamp)), splat(clamp));
    }
    store(y, out, i, count - i);
  }
}

[[gnu::flatten]] inline void add(const float* a, const float* b, float scale, size_t count,
                                 Destination out) {
  fill(out, count, [&](size_t i, size_t left) {
    return fma(load(b + i, left), splat(scale), load(a + i, left));
  });
}

[[gnu::flatten]] inline void rotate(const float* x, const float* cos, const float* sin, size_t half,
                                    float* out) {
  for_each_vector(half, [&](size_t i, size_t left) {
    const Floats a = load(x + i, left);
    const Floats b = load(x + half + i, left);
    const Floats c = load(cos + i, left);
    const Floats s = load(sin + i, left);
    store(fma(a, c, -(b * s)), out + i, left);
    store(fma(b, c, a * s), out + half + i, left);
  });
}

[[gnu::flatten]] inline bool all_finite(const float* x, size_t count) {
  Words seen{};  // The top bit is set once an exponent of all ones has carried into it.
  for_each_vector(count, [&](size_t i, size_t left) {
    seen |= (bits_of(load(x + i, left)) & 0x7F80'0000U) + 0x0080'0000U;
  });
  return (across_lanes(seen, [](Words a, Words b) { return a | b; })[0] >> 31U) == 0;
}

// Passes over a NaN, which the exponential that follows will carry on.
[[gnu::flatten]] inline float maximum(const float* x, size_t count) {
  const auto larger = [](Floats value, Floats best) { return value > best ? value : best; };
  Floats even = splat(-kInfinity);
  Floats odd = even;
  size_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    even = larger(load(x + i), even);
    odd = larger(load(x + i + kLanes), odd);
  }
  for (; i < count; i += kLanes) even = larger(load(x + i, count - i, -kInfinity), even);
  return across_lanes(larger(even, odd), larger)[0];
}

[[gnu::flatten]] inline float exponentiate(const float* x, size_t count, float max, float scale,
                                           Destination out) {
  constexpr size_t kTogether = kLanes == 16 ? 4 : 8;  // A block of keys, or less.
  Sum sum;
  const auto power = [&](Floats value) { return (value - splat(max)) * splat(scale); };
  const auto run = [&](Encoding encoding) {
    size_t i = 0;
    for (; i + kTogether * kLanes <= count; i += kTogether * kLanes) {
      Floats y[kTogether];
      each<kTogether>([&](size_t v) { y[v] = power(load(x + i + v * kLanes)); });
      exp_all(y);
      each<kTogether>([&](size_t v) {
        sum.add(v * kLanes, store(y[v], {out.data, encoding}, i + v * kLanes, kLanes));
      });
    }
    for_each_vector(count - i, [&](size_t past, size_t left) {
      const Floats y = exp(power(load(x + i + past, left, -kInfinity)));
      sum.add(past, store(y, {out.data, encoding}, i + past, left));
    });
  };
  // The usual encodings have a loop of their own.
  if (out.encoding == Encoding::kF32) {
    run(Encoding::kF32);
  } else {
    out.encoding == kBf16Operands ? run(kBf16Operands) : run(out.encoding);
  }
  return sum.total();
}

// All the maxima come first, so that no row's exponentials wait for its own.
[[gnu::flatten]] inline void softmax(const SoftmaxArgs& args) {
  const SoftmaxArgs w = args;  // A copy, which the stores below cannot alias.
  for (size_t row = 0; row < w.rows; ++row) {
    w.softmax[row].max = maximum(w.scores + row * w.stride, w.count);
  }
  for (size_t row = 0; row < w.rows; ++row) {
    const float max = w.softmax[row].max;
    const Destination out{w.out.data + row * w.out_stride, w.out.encoding};
    w.softmax[row] = {max * w.scale, exponentiate(w.scores + row * w.stride, w.count,
                                                  max == -kInfinity ? 0 : max, w.scale, out)};
  }
}

// The rows' factors share their exponentials, a lane each.
[[gnu::flatten]] inline void merge(Partial part, size_t rows, size_t columns, Partial total) {
  const auto merge_row = [&](size_t row, float max, Floats kept, Floats added) {
    const float* from = part.values + row * part.stride;
    float* to = total.values + row * total.stride;
    if (part.softmax[row].sum == 0) return;
    if (total.softmax[row].sum == 0) {
      total.softmax[row] = part.softmax[row];
      return for_each_vector(
          columns, [&](size_t i, size_t left) { store(load(from + i, left), to + i, left); });
    }
    const auto mix = [&](Floats more, Floats before) { return fma(more, added, before * kept); };
    total.softmax[row] = {max, mix(splat(part.softmax[row].sum), splat(total.softmax[row].sum))[0]};
    for_each_vector(columns, [&](size_t i, size_t left) {
      store(mix(load(from + i, left), load(to + i, left)), to + i, left);
    });
  };
  const auto maxima = [](const Softmax* softmax, size_t count) {
    float lanes[kLanes] = {};
    for (size_t i = 0; i < count; ++i) lanes[i] = softmax[i].max;
    return load(lanes);
  };
  for (size_t first = 0; first < rows; first += kLanes) {
    const size_t count = smaller(kLanes, rows - first);
    const Floats before = maxima(total.softmax + first, count);
    const Floats more = maxima(part.softmax + first, count);
    const Floats max = more > before ? more : before;
    Floats factors[] = {before - max, more - max};
    exp_all(factors);
    for (size_t i = 0; i < count; ++i) {
      merge_row(first + i, max[i], splat(factors[0][i]), splat(factors[1][i]));
    }
  }
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
