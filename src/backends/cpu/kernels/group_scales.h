#pragma once

#include "backends/cpu/kernels/float8.h"
#include "backends/cpu/kernels/integer_dots.h"

namespace isoline::backends::cpu::ISOLINE_ISA {

// What the blocks of one group share.
struct GroupScales {
  alignas(64) float scales[kPanelWidth];
  alignas(64) float zeros[kPanelWidth];
};

// Returns where the group's codes start.
template <Code kCode, bool kZeros>
[[gnu::always_inline]] inline const std::byte* read_group(const std::byte* stored, DType type,
                                                          GroupScales& group) {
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
  if (type == DType::kE4m3) {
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
  if constexpr (!kZeros) return stored;
#pragma GCC unroll 16
  for (size_t i = 0; i < kPanelWidth; i += kLanes) {
    store(to_floats(load_bytes(stored + i) - Dot<kCode>::kBias), group.zeros + i);
  }
  return stored + kPanelWidth;
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
