#pragma once

#include "backends/cpu/kernels/integer_dots.h"

namespace isoline::backends::cpu::ISOLINE_ISA {

// A block is one long chain of dependent steps, so this many take each step together, a lane each.
inline constexpr size_t kBlocksTogether = 4;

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
[[gnu::always_inline]] inline Words across_each(const Words (&x)[kBlocksTogether],
                                                const Combine& combine) {
  Words all =
      fold_both<2>(fold_both<1>(x[0], x[1], combine), fold_both<1>(x[2], x[3], combine), combine);
  if constexpr (kLanes > 4) all = combine(all, swap_lanes<4>(all));
  if constexpr (kLanes > 8) all = combine(all, swap_lanes<8>(all));
  return all;
}

// Writes one residual term of each block, and leaves in `x` what that misses.
template <bool kLimitsPairs, size_t kVectors>
[[gnu::always_inline]] inline void take_term(Floats (&x)[kBlocksTogether][kVectors], uint32_t zero,
                                             bool for_offsets,
                                             ActivationBlock* const (&out)[kBlocksTogether]) {
  // Adding this rounds a float to a whole number, which the low bits then hold.
  const Floats shifter = splat(0x1.8p23F);
  const auto size_bits = [](Floats part) { return bits_of(part) & 0x7FFF'FFFFU; };
  const auto larger = [](Words a, Words b) { return a > b ? a : b; };

  // Compared as integers, a NaN is the largest. It then reaches the sums through the scale.
  Words sizes[kBlocksTogether] = {};
  each<kBlocksTogether>([&](size_t r) {
    each<kVectors>([&](size_t v) {
      sizes[r] = larger(sizes[r], size_bits(x[r][v]));
      if constexpr (kLimitsPairs) {
        sizes[r] = larger(sizes[r], size_bits(x[r][v] + swap_lanes<1>(x[r][v])));
      }
    });
  });
  const Floats largest = floats_of(across_each(sizes, larger));
  const Floats steps = largest / splat(kLargestInputCode);
  const Floats inverses =
      largest < splat(kNegligibleInput) ? Floats{} : splat(kLargestInputCode) / largest;

  Words sums[kBlocksTogether] = {};
  each<kBlocksTogether>([&](size_t r) {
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
  Words starts = across_each(sums, [](Words a, Words b) { return a + b; }) * (0 - zero);
  if (for_offsets) starts = bits_of(scales * to_floats(starts));
  each<kBlocksTogether>([&](size_t r) {
    out[r]->scale = scales[r];
    out[r]->start = starts[r];
  });
}

template <size_t kLength, bool kLimitsPairs, typename Input>
[[gnu::flatten]] void quantize_blocks(const QuantizeArgs& rounding, uint32_t zero) {
  constexpr size_t kVectors = kLength / kLanes;
  const QuantizeArgs job = rounding;
  const auto* from = reinterpret_cast<const Input*>(job.x);

  for (size_t first = 0; first < job.blocks; first += kBlocksTogether) {
    Floats x[kBlocksTogether][kVectors];
    ActivationBlock* out[kBlocksTogether];
    each<kBlocksTogether>([&](size_t r) {
      const size_t block =
          smaller(first + r, job.blocks - 1);  // The last fills any lanes left over.
      out[r] = job.out + block * job.out_stride;
      each<kVectors>([&](size_t v) {
        const size_t at = (block * kVectors + v) * kLanes;
        x[r][v] = load(from + at);
        if (job.factors != nullptr) x[r][v] *= load(job.factors + at);
      });
    });
    for (size_t term = 0; term < job.terms; ++term) {
      take_term<kLimitsPairs>(x, zero, job.format.has_offsets, out);
      each<kBlocksTogether>([&](size_t r) {
        __builtin_prefetch(out[r] + 2, 1);  // For a later row. The blocks of one are far apart.
        ++out[r];
      });
    }
  }
}

template <typename Input>
void quantize_from(const QuantizeArgs& rounding) {
  with_format(rounding.format, [&]<Code kCode, Zero kZero>() {
    quantize_blocks<Dot<kCode>::kLength, limits_pairs(kCode), Input>(
        rounding, kZero == Zero::kMiddle ? Dot<kCode>::kZero : 1);
  });
}

inline void quantize_activations(const QuantizeArgs& rounding) {
  if (rounding.x_encoding == Encoding::kBf16) return quantize_from<Bf16>(rounding);
  quantize_from<float>(rounding);
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
