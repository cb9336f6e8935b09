#pragma once

#include "backends/cpu/kernels/integer_dots.h"

namespace isoline::backends::cpu::ISOLINE_ISA {

// A run is one long chain of dependent steps, so this many take each step together, a lane each.
inline constexpr size_t kRunsTogether = 4;

// Half of the lanes go on with `a`, and the others with `b`.
template <size_t kDistance, typename Combine>
[[gnu::always_inline]] inline Words fold_both(Words a, Words b, const Combine& combine) {
  return [&]<size_t... kLane>(std::index_sequence<kLane...> /*lanes*/) {
    constexpr auto kFrom = [](size_t lane) { return (lane & kDistance) == 0 ? 0 : kLanes; };
    return combine(__builtin_shufflevector(a, b, (kFrom(kLane) + kLane)...),
                   __builtin_shufflevector(a, b, (kFrom(kLane) + (kLane ^ kDistance))...));
  }(std::make_index_sequence<kLanes>());
}

// Combines the lanes of x[i] into lane i, in an order that depends on the vectors' width.
template <typename Combine>
[[gnu::always_inline]] inline Words across_each(const Words (&x)[kRunsTogether],
                                                const Combine& combine) {
  Words all =
      fold_both<2>(fold_both<1>(x[0], x[1], combine), fold_both<1>(x[2], x[3], combine), combine);
  if constexpr (kLanes > 4) all = combine(all, swap_lanes<4>(all));
  if constexpr (kLanes > 8) all = combine(all, swap_lanes<8>(all));
  return all;
}

// Writes one digit of each run, and leaves in `x` what that misses.
template <Code kCode, size_t kVectors>
[[gnu::always_inline]] inline void take_digit(Floats (&x)[kRunsTogether][kVectors], uint32_t zero,
                                              InputRun* const (&out)[kRunsTogether]) {
  // Adding this rounds a float to a whole number, which the low bits then hold.
  const Floats shifter = splat(0x1.8p23F);
  const auto size_bits = [](Floats part) { return bits_of(part) & 0x7FFF'FFFFU; };
  const auto larger = [](Words a, Words b) { return a > b ? a : b; };

  // Compared as integers, a NaN is the largest. It then reaches the sums through the scale.
  Words sizes[kRunsTogether] = {};
  each<kRunsTogether>([&](size_t r) {
    each<kVectors>([&](size_t v) {
      sizes[r] = larger(sizes[r], size_bits(x[r][v]));
      if constexpr (limits_pairs(kCode)) {
        sizes[r] = larger(sizes[r], size_bits(x[r][v] + swap_lanes<1>(x[r][v])));
      }
    });
  });
  const Floats largest = floats_of(across_each(sizes, larger));
  const Floats steps = largest / splat(kLargestInputCode);
  const Floats inverses =
      largest < splat(kNegligibleInput) ? Floats{} : splat(kLargestInputCode) / largest;

  Words sums[kRunsTogether] = {};
  each<kRunsTogether>([&](size_t r) {
    each<kVectors>([&](size_t v) {
      const Floats shifted = x[r][v] * splat(inverses[r]) + shifter;
      const Words codes = bits_of(shifted) - bits_of(shifter);
      const LaneBytes bytes = low_bytes(codes);
      __builtin_memcpy(out[r]->codes + v * kLanes, &bytes, kLanes);
      sums[r] += codes;
      x[r][v] -= (shifted - shifter) * splat(steps[r]);
    });
  });
  // With an infinite scale, the sums would depend on how each CPU treats the codes.
  const Floats scales = steps + (steps - steps);  // NOLINT(misc-redundant-expression)
  const Words starts = across_each(sums, [](Words a, Words b) { return a + b; }) * (0 - zero);
  each<kRunsTogether>([&](size_t r) {
    out[r]->scale = scales[r];
    out[r]->start = starts[r];
  });
}

template <Code kCode, typename Input>
[[gnu::flatten]] void round_runs(const InputRounding& rounding) {
  constexpr size_t kVectors = Dot<kCode>::kLength / kLanes;
  const InputRounding job = rounding;
  const uint32_t zero = job.format.has_zeros ? 1 : Dot<kCode>::kZero;
  const auto* from = reinterpret_cast<const Input*>(job.x);

  for (size_t first = 0; first < job.runs; first += kRunsTogether) {
    Floats x[kRunsTogether][kVectors];
    InputRun* out[kRunsTogether];
    each<kRunsTogether>([&](size_t r) {
      const size_t run = smaller(first + r, job.runs - 1);  // The last fills any lanes left over.
      out[r] = job.out + run * job.out_stride;
      each<kVectors>([&](size_t v) {
        const size_t at = (run * kVectors + v) * kLanes;
        x[r][v] = load(from + at);
        if (job.factors != nullptr) x[r][v] *= load(job.factors + at);
      });
    });
    for (size_t digit = 0; digit < job.digits; ++digit) {
      take_digit<kCode>(x, zero, out);
      each<kRunsTogether>([&](size_t r) {
        __builtin_prefetch(out[r] + 2, 1);  // For a later row. The runs of one are far apart.
        ++out[r];
      });
    }
  }
}

template <typename Input>
void round_inputs_from(const InputRounding& rounding) {
  if (rounding.format.code == Code::kE2m1) return round_runs<Code::kE2m1, Input>(rounding);
  if (rounding.format.code == Code::kUint4) return round_runs<Code::kUint4, Input>(rounding);
  round_runs<Code::kUint8, Input>(rounding);
}

inline void round_inputs(const InputRounding& rounding) {
  if (rounding.x_encoding == Encoding::kBf16) return round_inputs_from<Bf16>(rounding);
  round_inputs_from<float>(rounding);
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
