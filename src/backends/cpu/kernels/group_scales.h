#pragma once

#include "backends/cpu/kernels/float8.h"
#include "backends/cpu/kernels/integer_dots.h"

namespace isoline::backends::cpu::ISOLINE_ISA {

// What the blocks of one group share.
struct GroupScales {
  alignas(64) float scales[kPanelWidth];
  alignas(64) float zeros[kPanelWidth];  // Or offsets.
  const F16* super_block = nullptr;      // Its scales, and then its offsets.
  size_t left_in_super_block = 0;
};

// The formats that may have offsets or sub-scales, and whose scales are F16.
template <Code kCode, Zero kZero>
[[gnu::always_inline]] inline const std::byte* read_gguf_group(const std::byte* stored,
                                                               bool has_sub_scales,
                                                               GroupScales& group) {
  constexpr size_t kCount = (kZero == Zero::kOffset ? 2 : 1) * kPanelWidth;
  const auto fill = [&](const auto& vector_at) __attribute__((always_inline)) {
#pragma GCC unroll 32
    for (size_t i = 0; i < kCount; i += kLanes) {
      store(vector_at(i), (i < kPanelWidth ? group.scales : group.zeros) + i % kPanelWidth);
    }
  };
  if (!has_sub_scales) {
    fill([&](size_t i) { return load(reinterpret_cast<const F16*>(stored) + i); });
    return stored + kCount * sizeof(F16);
  }
  if (group.left_in_super_block-- == 0) {
    group.super_block = reinterpret_cast<const F16*>(stored);
    group.left_in_super_block = checkpoint::kSuperBlock / Dot<kCode>::kLength - 1;
    stored += kCount * sizeof(F16);
  }
  const F16* shared = group.super_block;
  fill([&](size_t i) {
    return load(shared + i) * to_floats(load_bytes(stored + i) - checkpoint::kSubScaleZero);
  });
  return stored + kCount;
}

// Returns where the group's codes start.
template <Code kCode, Zero kZero>
[[gnu::always_inline]] inline const std::byte* read_group(const std::byte* stored,
                                                          IntegerFormat format,
                                                          GroupScales& group) {
  if constexpr (kZero == Zero::kOffset ||
                (kCode != Code::kUint8 && kCode != Code::kUint4 && kCode != Code::kE2m1)) {
    return read_gguf_group<kCode, kZero>(stored, format.has_sub_scales, group);
  }
  const DType type = format.scale_type;
  constexpr float kUnit = kCode == Code::kE2m1 ? 0.5F : 1;
  const auto read = [&](size_t element_bytes, const auto& vector_at) {
#pragma GCC unroll 16
    for (size_t i = 0; i < kPanelWidth; i += kLanes) store(vector_at(i), group.scales + i);
    stored += kPanelWidth * element_bytes;
  };
  const auto read_as = [&]<typename T>(const T* scales) {
    read(sizeof(T),
         [&](size_t i) { return kUnit == 1 ? load(scales + i) : load(scales + i) * kUnit; });
  };
  if (kCode == Code::kE2m1 && type == DType::kE8m0) {
    read(1, [&](size_t i) {
      const Words bits = load_bytes(stored + i) << 23U;
      return floats_of(bits > kSmallestE8m0Bits ? bits : kSmallestE8m0Bits) * kUnit;
    });
  } else if (type == DType::kE4m3) {
    constexpr float kGain = kUnit * gain_of(DType::kE4m3);
    constexpr size_t kHalf = kPanelWidth / 2;
    const auto* pairs = reinterpret_cast<const E4m3*>(stored);
    read(1, [&](size_t i) { return decode(pairs, i % kHalf / kLanes, i >= kHalf) * kGain; });
  } else if (type == DType::kF16) {
    read_as(reinterpret_cast<const F16*>(stored));
  } else if (type == DType::kBf16) {
    read_as(reinterpret_cast<const Bf16*>(stored));
  } else {
    read_as(reinterpret_cast<const float*>(stored));
  }
  if constexpr (kZero != Zero::kStored) return stored;
#pragma GCC unroll 16
  for (size_t i = 0; i < kPanelWidth; i += kLanes) {
    store(to_floats(load_bytes(stored + i) - Dot<kCode>::kBias), group.zeros + i);
  }
  return stored + kPanelWidth;
}

struct InputScales {
  template <typename Block>
  [[gnu::always_inline]] explicit InputScales(const Block& x)
      : scale(splat(x.scale)), start(splat_word(&x.start)) {}

  Floats scale;
  Words start;
};

// One link of the chain that QuantGemmArgs defines, for the channels from `at` on.
template <Zero kZero>
[[gnu::always_inline]] inline Floats add_dot(Words exact, const GroupScales& group, size_t at,
                                             const InputScales& x, Floats sum) {
  Floats dot = to_floats(exact);
  // Whole numbers below 2^24, so this is exact too.
  if constexpr (kZero == Zero::kStored) dot = fma(load(group.zeros + at), to_floats(x.start), dot);
  sum = fma(dot, load(group.scales + at) * x.scale, sum);
  return kZero == Zero::kOffset ? fma(load(group.zeros + at), floats_of(x.start), sum) : sum;
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
