#pragma once

// The vector layer. An instruction set supplies the following; the rest is written here, once.
//
//   kLanes, kAccumulators     the width of a vector, and how many sums fit in registers
//   Floats, Words, LaneBytes  a float, a 32-bit integer or a byte for each lane
//   splat, fma, and conversions between widths
//   look_up_nibbles           replaces each byte by an entry of a table of 16
//   dot_bytes                 adds a lane's four products of weights, which are signed only if
//                             kSignedWeights, and inputs from -127 to 127
//   dot_squares               where there is a matrix instruction: the same for two rows at once
//   dot_in_pairs, add_pairs   where that has no instruction: the same as two sums of 16 bits, and
//                             their total, each times a factor of 16 bits
//
// Kernel code calls no inline function from outside its own namespace: the linker could keep this
// copy of it, and run it on a CPU that lacks the instructions.
#include ISOLINE_VECTOR_LAYER

#include <utility>

#include "backends/cpu/kernels/kernels.h"

namespace isoline::backends::cpu::ISOLINE_ISA {

using Shorts = uint16_t __attribute__((vector_size(sizeof(Floats))));
using HalfWords = uint16_t __attribute__((vector_size(sizeof(Floats) / 2)));

inline constexpr float kInfinity = __builtin_inff();
inline constexpr size_t kMaxTileRows = 6;
#if defined(ISOLINE_HAS_BF16_DOT)
inline constexpr Encoding kBf16Operands = Encoding::kBf16;
#else
inline constexpr Encoding kBf16Operands = Encoding::kBf16InF32;
#endif

#if defined(ISOLINE_HAS_AMX_BF16)
inline constexpr bool kIsPortable = false;
#else
inline constexpr bool kIsPortable = true;
#endif

// The widest power of two that divides the panel and leaves the sums in registers.
constexpr size_t tile_vectors(size_t rows, size_t sums = kAccumulators) {
  size_t vectors = kPanelWidth / kLanes;
  while (vectors * rows > sums || vectors > 8) vectors /= 2;
  return vectors;
}

struct Place {
  size_t row;
  size_t vector;
};

// An order to visit a tile in, which keeps in registers whichever of its two sides is shorter.
template <size_t kRows, size_t kVectors>
constexpr Place place_in_tile(size_t index) {
  return kRows < kVectors ? Place{index % kRows, index / kRows}
                          : Place{index / kVectors, index % kVectors};
}

inline Words bits_of(Floats x) { return reinterpret_cast<Words>(x); }
inline Floats floats_of(Words bits) { return reinterpret_cast<Floats>(bits); }
inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

// Otherwise the compiler keeps what it has loaded for later, and pushes the sums out of registers.
[[gnu::always_inline]] inline void forget_loads() { asm volatile("" ::: "memory"); }

// Takes the words as signed.
inline Floats to_floats(Words x) {
  using Ints = int32_t __attribute__((vector_size(sizeof(Words))));
  return __builtin_convertvector(reinterpret_cast<Ints>(x), Floats);
}

// Swaps each lane with the one whose number differs in the bit kDistance.
template <size_t kDistance, typename Vector>
[[gnu::always_inline]] inline Vector swap_lanes(Vector x) {
  return [&]<size_t... kLane>(std::index_sequence<kLane...> /*lanes*/) {
    return __builtin_shufflevector(x, x, (kLane ^ kDistance)...);
  }(std::make_index_sequence<kLanes>());
}

// Combines all the lanes into every lane, folding them in halves.
template <size_t kDistance = kLanes / 2, typename Vector, typename Combine>
[[gnu::always_inline]] inline Vector across_lanes(Vector x, const Combine& combine) {
  x = combine(x, swap_lanes<kDistance>(x));
  if constexpr (kDistance > 1) x = across_lanes<kDistance / 2>(x, combine);
  return x;
}

template <typename T>
T load_raw(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

inline Floats load(const float* from) { return load_raw<Floats>(from); }
inline Floats load(const Bf16* from) { return floats_of(load_shorts(from) << 16U); }
inline Words splat_word(const void* from) { return Words{} + load_raw<uint32_t>(from); }

// Lanes from `count` on hold `filler`, and their memory is not read.
[[gnu::always_inline]] inline Floats load(const float* from, size_t count, float filler = 0) {
  if (count >= kLanes) [[likely]] {
    return load(from);
  }
  Floats x = splat(filler);
  for (size_t i = 0; i < count; ++i) x[i] = from[i];
  return x;
}

// To nearest, ties to even. A NaN is made one that rounding cannot carry into the sign.
inline Floats round_to_bf16(Floats x) {
  const Words bits = bits_of(x);
  const Words rounded = (bits + 0x7FFFU + ((bits >> 16U) & 1U)) & 0xFFFF'0000U;
  const Words not_a_number = Words{} + 0x7FC0'0000U;
  return floats_of(x != x ? not_a_number : rounded);  // NOLINT(misc-redundant-expression)
}

// Writes the first `count` lanes as elements `index` onward. Returns them as a matmul will read
// them, which is rounded for the BF16 encodings.
[[gnu::always_inline]] inline Floats store(Floats x, Destination out, size_t index, size_t count) {
  const auto copy = [&](const auto& lanes) {
    constexpr size_t kSize = sizeof lanes / kLanes;
    if (count >= kLanes) [[likely]] {
      __builtin_memcpy(out.data + index * kSize, &lanes, sizeof lanes);
    } else {
      const auto spilled = lanes;
      __builtin_memcpy(out.data + index * kSize, &spilled, count * kSize);
    }
  };
#if defined(ISOLINE_HAS_BF16_DOT)
  if (out.encoding == Encoding::kBf16) {
    const auto halves = reinterpret_cast<HalfWords>(narrow_to_bf16(x));
    copy(halves);
    return floats_of(load_shorts(&halves) << 16U);
  }
#endif
  if (out.encoding == Encoding::kBf16 || out.encoding == Encoding::kBf16InF32) x = round_to_bf16(x);
  if (out.encoding == Encoding::kBf16) {
    copy(__builtin_convertvector(bits_of(x) >> 16U, HalfWords));
  } else if (out.encoding == Encoding::kF16) {
    F16 halves[kLanes];
    store(x, halves);
    copy(load_raw<HalfWords>(halves));
  } else {
    copy(x);
  }
  return x;
}

inline void store(Floats x, float* to, size_t count = kLanes) {
  store(x, {reinterpret_cast<std::byte*>(to), Encoding::kF32}, 0, count);
}

template <size_t kCount, typename Body>
[[gnu::always_inline]] inline void each(const Body& body) {
#pragma GCC unroll 16
  for (size_t i = 0; i < kCount; ++i) body(i);
}

// Calls use<rows>(), for rows from 1 to kRows.
template <size_t kRows, typename Use>
void with_rows(size_t rows, const Use& use) {
  if constexpr (kRows > 0) {
    rows == kRows ? use.template operator()<kRows>() : with_rows<kRows - 1>(rows, use);
  }
}

// Calls body(index, left) for each vector of `count` elements. In all but the tail, the compiler
// then knows that no lane is left over.
template <typename Body>
[[gnu::always_inline]] inline void for_each_vector(size_t count, const Body& body) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, count - i);
}

// Writes make(index, left) for each vector. The usual encodings have a loop of their own.
template <typename Make>
[[gnu::always_inline]] inline void fill(Destination out, size_t count, const Make& make) {
  size_t i = 0;
  const auto fill_as = [&](Encoding encoding) __attribute__((always_inline)) {
    for (; i + kLanes <= count; i += kLanes)
      store(make(i, kLanes), {out.data, encoding}, i, kLanes);
  };
  if (out.encoding == Encoding::kF32) fill_as(Encoding::kF32);
  if (out.encoding == kBf16Operands) fill_as(kBf16Operands);
  for (; i < count; i += kLanes) store(make(i, count - i), out, i, count - i);
}

// Sums element i into lane i % 16 and then folds the lanes in halves, at any vector width.
class Sum {
 public:
  // `index` is that of the first lane's element, a multiple of kLanes.
  void add(size_t index, Floats x) { parts_[index / kLanes % kParts] += x; }

  float total() const {
    Floats all = parts_[0];
    if constexpr (kParts == 2) all += parts_[kParts / 2];
    if constexpr (kParts == 4)
      all = (all + parts_[kParts / 2]) + (parts_[kParts / 4] + parts_[kParts - 1]);
    return across_lanes(all, [](Floats a, Floats b) { return a + b; })[0];
  }

 private:
  static constexpr size_t kVirtualLanes = 16;
  static constexpr size_t kParts = kVirtualLanes / kLanes;
  Floats parts_[kParts] = {};
};

// In place. For x <= 0, within 3 units in the last place. Zero below -86; a NaN stays a NaN. Each
// result is one long chain, so they take each step together: a processor sees too few at once.
template <size_t kCount>
[[gnu::always_inline]] inline void exp_all(Floats (&x)[kCount]) {
  constexpr float kSeries[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  // Adding this rounds to a whole number n and leaves n + 127 in the low bits.
  const Floats shifter = splat(0x1.8p23F + 127);
  Floats power[kCount];
  Floats r[kCount];
  each<kCount>([&](size_t i) { power[i] = fma(x[i], splat(0x1.715476p0F), shifter); });
  each<kCount>([&](size_t i) {
    const Floats n = power[i] - shifter;
    // x - n ln 2, with ln 2 in two parts.
    r[i] = fma(n, splat(-0x1.7F7D1Cp-20F), fma(n, splat(-0x1.62E4p-1F), x[i]));
  });
  Floats series[kCount];
  each<kCount>([&](size_t i) { series[i] = splat(1.0F / 720); });
#pragma GCC unroll 8
  for (const float term : kSeries) {
    each<kCount>([&](size_t i) { series[i] = fma(series[i], r[i], splat(term)); });
  }
  each<kCount>([&](size_t i) {
    x[i] = x[i] < splat(-86) ? Floats{} : series[i] * floats_of(bits_of(power[i]) << 23U);
  });
}

[[gnu::always_inline]] inline Floats exp(Floats x) {
  Floats one[] = {x};
  exp_all(one);
  return one[0];
}

inline Floats minus_size_of(Floats x) { return floats_of(bits_of(x) | 0x8000'0000U); }

// exp(-|x|), on which the curves below are built so that nothing can overflow.
inline Floats decay_of(Floats x) { return exp(minus_size_of(x)); }

inline Floats sigmoid(Floats x) {
  const Floats decay = decay_of(x);
  return (x < Floats{} ? decay : splat(1)) / (splat(1) + decay);
}

template <size_t kCount>
[[gnu::always_inline]] inline void silu_all(Floats (&x)[kCount]) {
  Floats decay[kCount];
  each<kCount>([&](size_t i) { decay[i] = minus_size_of(x[i]); });
  exp_all(decay);
  each<kCount>(
      [&](size_t i) { x[i] = (x[i] < Floats{} ? x[i] * decay[i] : x[i]) / (splat(1) + decay[i]); });
}

inline Floats silu(Floats x) {
  Floats one[] = {x};
  silu_all(one);
  return one[0];
}

// (1 + tanh(z)) / 2 is sigmoid(2z).
inline Floats gelu_by_tanh(Floats x) {
  return x * sigmoid(x * fma(x * x, splat(1.5957691F * 0.044715F), splat(1.5957691F)));
}

// The normal distribution's tail, by Abramowitz and Stegun's 26.2.17, which is within 1e-7.
inline Floats gelu(Floats x) {
  const Floats t =
      splat(1) / fma(floats_of(bits_of(x) & 0x7FFF'FFFFU), splat(0.2316419F), splat(1));
  Floats series = fma(splat(1.330274429F), t, splat(-1.821255978F));
  series = fma(series, t, splat(1.781477937F));
  series = fma(series, t, splat(-0.356563782F));
  series = fma(series, t, splat(0.319381530F));
  const Floats tail = series * t * splat(0.39894228F) * exp(x * x * splat(-0.5F));
  return x * (x < Floats{} ? tail : splat(1) - tail);
}

[[gnu::noinline]] inline Floats signed_root(Floats x) {
  for (size_t i = 0; i < sizeof(x) / sizeof(float); ++i) {
    const float size = __builtin_fabsf(x[i]);
    const float root = __builtin_sqrtf(size < kLeastRadicand ? kLeastRadicand : size);
    x[i] = size == 0 ? x[i] : __builtin_copysignf(root, x[i]);
  }
  return x;
}

inline Floats activate(ActivationFn fn, Floats x) {
  if (fn == ActivationFn::kIdentity) return x;
  if (fn == ActivationFn::kSilu) return silu(x);
  if (fn == ActivationFn::kSigmoid) return sigmoid(x);
  if (fn == ActivationFn::kQuickGelu) return x * sigmoid(x * splat(kQuickGeluSlope));
  if (fn == ActivationFn::kTanh) return fma(sigmoid(x + x), splat(2), splat(-1));
  if (fn == ActivationFn::kSignedRoot) return signed_root(x);
  return fn == ActivationFn::kGelu ? gelu(x) : gelu_by_tanh(x);
}

// log(1 + exp(x)), from log(1 + y) = 2 atanh(s), where s = y / (2 + y) is at most a third.
inline Floats softplus(Floats x) {
  const Floats decay = decay_of(x);
  const Floats s = decay / (splat(2) + decay);
  Floats series = splat(2.0F / 15);
#pragma GCC unroll 8
  for (int power = 13; power > 0; power -= 2) {
    series = fma(series, s * s, splat(2.0F / static_cast<float>(power)));
  }
  return fma(series, s, x > Floats{} ? x : Floats{});
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
