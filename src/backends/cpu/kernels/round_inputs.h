#pragma once

#include "backends/cpu/kernels/integer_dots.h"

namespace isoline::backends::cpu::ISOLINE_ISA {

template <Code kCode, typename Input>
void round_runs(const InputRounding& rounding) {
  constexpr size_t kVectors = Dot<kCode>::kLength / kLanes;
  // Adding this rounds a float to a whole number, which the low bits then hold.
  const Floats shifter = splat(0x1.8p23F);
  const InputRounding job = rounding;
  const uint32_t zero = job.format.has_zeros ? 1 : Dot<kCode>::kZero;
  const auto* from = reinterpret_cast<const Input*>(job.x);
  const auto size_bits = [](Floats x) { return bits_of(x) & 0x7FFF'FFFFU; };
  const auto larger = [](Words a, Words b) { return a > b ? a : b; };

  for (size_t run = 0; run < job.runs; ++run) {
    Floats x[kVectors];
#pragma GCC unroll 8
    for (size_t v = 0; v < kVectors; ++v) {
      const size_t at = (run * kVectors + v) * kLanes;
      x[v] = job.factors != nullptr ? load(from + at) * load(job.factors + at) : load(from + at);
    }

    for (size_t digit = 0; digit < job.digits; ++digit) {
      // Compared as integers, a NaN is the largest. It then reaches the sums through the scale.
      Words sizes{};
#pragma GCC unroll 8
      for (const Floats& part : x) {
        sizes = larger(sizes, size_bits(part));
        if constexpr (limits_pairs(kCode))
          sizes = larger(sizes, size_bits(part + swap_lanes<1>(part)));
      }
      const float largest = floats_of(across_lanes(sizes, larger))[0];
      const float step = largest / kLargestInputCode;
      const Floats inverse = splat(largest < kNegligibleInput ? 0 : kLargestInputCode / largest);

      InputRun& out = job.out[run * job.out_stride + digit];
      __builtin_prefetch(&out + 2, 1);  // For a later row. The runs of one are far apart.
      Words sum{};
#pragma GCC unroll 8
      for (size_t v = 0; v < kVectors; ++v) {
        const Floats shifted = x[v] * inverse + shifter;
        const Words codes = bits_of(shifted) - bits_of(shifter);
        const LaneBytes bytes = low_bytes(codes);
        __builtin_memcpy(out.codes + v * kLanes, &bytes, kLanes);
        sum += codes;
        x[v] -= (shifted - shifter) * splat(step);
      }
      // With an infinite scale, the sums would depend on how each CPU treats the codes.
      out.scale = step + (step - step);  // NOLINT(misc-redundant-expression)
      out.start = 0 - zero * across_lanes(sum, [](Words a, Words b) { return a + b; })[0];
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
