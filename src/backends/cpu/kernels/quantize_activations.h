#pragma once

#include "backends/cpu/kernels/integer_dots.h"
#include "backends/cpu/kernels/prefetch.h"
#include "checkpoint/rotation.h"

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

inline constexpr auto kLarger = [](Words a, Words b) { return a > b ? a : b; };
inline constexpr auto kPlus = [](Words a, Words b) { return a + b; };

// Compared as integers, a NaN is the largest. It then reaches the sums through the scale.
template <bool kLimitsPairs>
[[gnu::always_inline]] inline Words sizes_of(Floats x) {
  const auto size_bits = [](Floats part) { return bits_of(part) & 0x7FFF'FFFFU; };
  return kLimitsPairs ? kLarger(size_bits(x), size_bits(x + swap_lanes<1>(x))) : size_bits(x);
}

// Rounds to whole numbers, which it writes as bytes and returns.
[[gnu::always_inline]] inline Words write_codes(Floats x, int8_t* out) {
  // Adding this rounds a float to a whole number, which the low bits then hold.
  const Floats shifter = splat(0x1.8p23F);
  const Words codes = bits_of(x + shifter) - bits_of(shifter);
  const LaneBytes bytes = low_bytes(codes);
  __builtin_memcpy(out, &bytes, kLanes);
  return codes;
}

struct InputSteps {
  [[gnu::always_inline]] explicit InputSteps(Words largest)
      : steps(floats_of(largest) / splat(kLargestInputCode)),
        inverses(floats_of(largest) < splat(kNegligibleInput)
                     ? Floats{}
                     : splat(kLargestInputCode) / floats_of(largest)) {}

  // With an infinite scale, the sums would depend on how each CPU treats the codes.
  Floats scales() const { return steps + (steps - steps); }  // NOLINT(misc-redundant-expression)

  // Rounds by one lane's step. Writes and returns the codes, and leaves in `x` what they miss.
  [[gnu::always_inline]] Words take(size_t lane, Floats& x, int8_t* out) const {
    const Words codes = write_codes(x * splat(inverses[lane]), out);
    x -= to_floats(codes) * splat(steps[lane]);
    return codes;
  }

  Floats steps;
  Floats inverses;
};

// Writes one residual term of each block.
template <bool kLimitsPairs, size_t kVectors>
[[gnu::always_inline]] inline void take_term(Floats (&x)[kBlocksTogether][kVectors], uint32_t zero,
                                             bool for_offsets,
                                             ActivationBlock* const (&out)[kBlocksTogether]) {
  Words sizes[kBlocksTogether] = {};
  each<kBlocksTogether>([&](size_t r) {
    each<kVectors>(
        [&](size_t v) { sizes[r] = kLarger(sizes[r], sizes_of<kLimitsPairs>(x[r][v])); });
  });
  const InputSteps steps(across_each(sizes, kLarger));
  Words sums[kBlocksTogether] = {};
  each<kBlocksTogether>([&](size_t r) {
    each<kVectors>(
        [&](size_t v) { sums[r] += steps.take(r, x[r][v], out[r]->codes + v * kLanes); });
  });
  const Floats scales = steps.scales();
  Words starts = across_each(sums, kPlus) * (0 - zero);
  if (for_offsets) starts = bits_of(scales * to_floats(starts));
  each<kBlocksTogether>([&](size_t r) {
    out[r]->scale = scales[r];
    out[r]->start = starts[r];
  });
}

template <typename Input>
[[gnu::always_inline]] inline Floats load_inputs(const QuantizeArgs& job, size_t place) {
  const Floats x = load(reinterpret_cast<const Input*>(job.x) + place);
  return job.factors != nullptr ? x * load(job.factors + place) : x;
}

template <size_t kLength, bool kLimitsPairs, typename Input>
[[gnu::flatten]] void quantize_blocks(const QuantizeArgs& rounding, uint32_t zero) {
  constexpr size_t kVectors = kLength / kLanes;
  const QuantizeArgs job = rounding;

  for (size_t first = 0; first < job.blocks; first += kBlocksTogether) {
    Floats x[kBlocksTogether][kVectors];
    ActivationBlock* out[kBlocksTogether];
    each<kBlocksTogether>([&](size_t r) {
      const size_t block =
          smaller(first + r, job.blocks - 1);  // The last fills any lanes left over.
      out[r] = static_cast<ActivationBlock*>(job.out) + block * job.out_stride;
      each<kVectors>(
          [&](size_t v) { x[r][v] = load_inputs<Input>(job, block * kLength + v * kLanes); });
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

inline constexpr size_t kRunVectors = checkpoint::kRotatedRun / kLanes;
inline constexpr size_t kBlockVectors = kMaxQuantBlock / kLanes;

struct RotationGains {
  float values[checkpoint::kRotatedRun];
};
inline constexpr RotationGains kRotationGains = [] {
  RotationGains gains{};
  for (size_t i = 0; i < checkpoint::kRotatedRun; ++i)
    gains.values[i] = checkpoint::rotation_gain(i);
  return gains;
}();

// The butterflies within a vector.
template <size_t kDistance = 1>
[[gnu::always_inline]] inline Floats rotate_lanes(Floats x) {
  const Floats signs = []<size_t... kLane>(std::index_sequence<kLane...> /*lanes*/) {
    return Floats{((kLane & kDistance) != 0 ? -1.0F : 1.0F)...};
  }(std::make_index_sequence<kLanes>());
  x = fma(x, signs, swap_lanes<kDistance>(x));
  if constexpr (2 * kDistance < kLanes) x = rotate_lanes<2 * kDistance>(x);
  return x;
}

[[gnu::always_inline]] inline void apply_gains(Floats (&x)[kRunVectors]) {
  each<kRunVectors>([&](size_t v) { x[v] *= load(kRotationGains.values + v * kLanes); });
}

[[gnu::always_inline]] inline void apply_butterflies(Floats (&x)[kRunVectors]) {
  each<kRunVectors>([&](size_t v) { x[v] = rotate_lanes(x[v]); });
#pragma GCC unroll 4
  for (size_t distance = 1; distance < kRunVectors; distance *= 2) {
    each<kRunVectors>([&](size_t v) {
      if ((v & distance) != 0) return;
      const Floats a = x[v];
      x[v] = a + x[v | distance];
      x[v | distance] = a - x[v | distance];
    });
  }
}

// As checkpoint::rotate does.
[[gnu::always_inline]] inline void rotate_run(Floats (&x)[kRunVectors]) {
  apply_gains(x);
  apply_butterflies(x);
}

template <typename Input>
[[gnu::always_inline]] inline void load_rotated(const QuantizeArgs& job, size_t place,
                                                Floats* out) {
  Floats x[kRunVectors];
  each<kRunVectors>([&](size_t v) { x[v] = load_inputs<Input>(job, place + v * kLanes); });
  rotate_run(x);
  each<kRunVectors>([&](size_t v) { out[v] = x[v]; });
}

// The inputs of a super-block, or what its terms so far have missed of them.
struct SuperBlockInputs {
  template <typename Input>
  [[gnu::always_inline]] void load(const QuantizeArgs& job, size_t block) {
    blocks = smaller(job.format.blocks_per_scale, job.blocks - block);
    const size_t first = block * kMaxQuantBlock;
    const size_t end = first + blocks * kMaxQuantBlock;
    size_t place = first;
    for (; place < smaller(end, job.rotated_places); place += checkpoint::kRotatedRun) {
      load_rotated<Input>(job, place, x + (place - first) / kLanes);
    }
    for (; place < end; place += kLanes)
      x[(place - first) / kLanes] = load_inputs<Input>(job, place);
  }

  template <Code kCode>
  [[gnu::always_inline]] Words sizes() const {
    Words all{};
    for (size_t block = 0; block < blocks; ++block) {
      Words own{};
      each<kBlockVectors>([&](size_t v) {
        own = kLarger(own, sizes_of<limits_pairs(kCode)>(x[block * kBlockVectors + v]));
      });
      all = kLarger(all, own);
    }
    return all;
  }

  // Writes the codes of one residual term, by one lane's step. Returns their sum, still in lanes.
  template <Code kCode, bool kIsLast>
  [[gnu::always_inline]] Words take(const InputSteps& steps, size_t lane,
                                    ActivationSuperBlock& out) {
    const auto take_block = [&](size_t block) __attribute__((always_inline)) {
      Words sum{};
      each<kBlockVectors>([&](size_t v) {
        const size_t index = block * kBlockVectors + v;
        Floats rest = x[index];
        sum += steps.take(lane, rest, out.codes + index * kLanes);
        if constexpr (!kIsLast) x[index] = rest;
      });
      return sum;
    };
    Words all{};
    for (size_t first = 0; first < blocks; first += kBlocksTogether) {
      Words sums[kBlocksTogether];
      each<kBlocksTogether>([&](size_t i) {
        sums[i] = first + i < blocks ? take_block(first + i) : Words{};
        all += sums[i];
      });
      if constexpr (kCode == Code::kUint4) {
        const Words starts =
            (0 - across_each(sums, kPlus)) * Dot<kCode>::kZero & NibbleSum::kStartMask;
        __builtin_memcpy(out.block_starts + first, &starts, kBlocksTogether * sizeof(uint32_t));
      }
    }
    return all;
  }

  Floats x[checkpoint::kSuperBlock / kLanes];
  size_t blocks;
};

// Writes one residual term of `count` super-blocks, `stride` apart.
template <Code kCode, bool kIsLast>
[[gnu::always_inline]] inline void take_term(SuperBlockInputs* inputs, size_t count,
                                             ActivationSuperBlock* out, size_t stride) {
  Words lanes[kBlocksTogether];
  each<kBlocksTogether>(
      [&](size_t i) { lanes[i] = i < count ? inputs[i].sizes<kCode>() : Words{}; });
  const InputSteps steps(across_each(lanes, kLarger));
  for (size_t i = 0; i < count; ++i)
    lanes[i] = inputs[i].take<kCode, kIsLast>(steps, i, out[i * stride]);
  const Floats scales = steps.scales();
  const Words starts = 0 - across_each(lanes, kPlus);
  for (size_t i = 0; i < count; ++i) {
    out[i * stride].scale = scales[i];
    out[i * stride].start = starts[i];
  }
}

template <Code kCode, typename Input>
[[gnu::flatten]] void quantize_super_blocks(const QuantizeArgs& rounding) {
  const QuantizeArgs job = rounding;
  auto* out = static_cast<ActivationSuperBlock*>(job.out);
  for (size_t block = 0; block < job.blocks; out += kBlocksTogether * job.out_stride) {
    SuperBlockInputs inputs[kBlocksTogether];
    size_t count = 0;
    for (; count < kBlocksTogether && block < job.blocks; block += inputs[count++].blocks) {
      // For a later row. The super-blocks of one are far apart.
      const auto later = reinterpret_cast<uintptr_t>(out + count * job.out_stride + job.terms);
      each<sizeof *out / kCacheLine>(
          [&](size_t i) __attribute__((always_inline)) { prefetch(later + i * kCacheLine); });
      inputs[count].load<Input>(job, block);
    }
    for (size_t term = 0; term + 1 < job.terms; ++term)
      take_term<kCode, false>(inputs, count, out + term, job.out_stride);
    take_term<kCode, true>(inputs, count, out + job.terms - 1, job.out_stride);
  }
}

template <typename Input>
void quantize_from(const QuantizeArgs& rounding) {
  if (rounding.format.blocks_per_scale > 1) {
    return rounding.format.code == Code::kUint8
               ? quantize_super_blocks<Code::kUint8, Input>(rounding)
               : quantize_super_blocks<Code::kUint4, Input>(rounding);
  }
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
