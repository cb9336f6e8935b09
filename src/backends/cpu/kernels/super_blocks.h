#pragma once

#include "backends/cpu/kernels/group_scales.h"

// What the matmuls over super-blocks share. They sum a super-block in integers, and take the
// weights' zero off once for that whole sum.
namespace isoline::backends::cpu::ISOLINE_ISA {

inline constexpr size_t kBlockSteps = kMaxQuantBlock / kStepLength;

struct UnitSubScales {
  std::byte bytes[kPanelWidth];
};
inline constexpr UnitSubScales kUnitSubScales = [] {
  UnitSubScales ones{};
  for (std::byte& one : ones.bytes) one = std::byte{checkpoint::kSubScaleZero + 1};
  return ones;
}();

// Goes through a panel of kUint8 or kUint4.
template <Code kCode>
class SuperBlockReader {
 public:
  // `excess` is how far above (code - middle) * sub-scale the kernel takes its weights.
  void start(const QuantGemmArgs& args, int32_t excess) {
    at_ = args.panel;
    format_ = args.format;
    blocks_per_group_ = format_.has_sub_scales ? kMaxBlocksPerScale : args.blocks_per_group;
    left_in_group_ = 0;
    excess_ = static_cast<float>(excess);
    for (size_t i = 0; i < kPanelWidth; i += kLanes) store(splat(excess_), group_.zeros + i);
  }

  const std::byte* at() const { return at_; }
  // Its zeros are what each weight is still too large by.
  const GroupScales& group() const { return group_; }

  [[gnu::always_inline]] void enter(size_t blocks) {
    if (left_in_group_ == 0) {
      at_ = read_group<kCode, Zero::kMiddle>(at_, format_, group_);
      if (kCode == Code::kUint4 && format_.has_zeros) read_zeros();
      left_in_group_ = blocks_per_group_;
    }
    left_in_group_ -= blocks;
  }

  // Each block of nibbles begins with these, unless they are ones.
  [[gnu::always_inline]] const std::byte* take_sub_scales() {
    return format_.has_sub_scales ? take(kPanelWidth) : kUnitSubScales.bytes;
  }

  [[gnu::always_inline]] const std::byte* take(size_t bytes) {
    at_ += bytes;
    return at_ - bytes;
  }

 private:
  void read_zeros() {
    const std::byte* stored = take(kPanelWidth);
    for (size_t i = 0; i < kPanelWidth; i += kLanes) {
      store(to_floats(load_bytes(stored + i) - Dot<kCode>::kZero) + excess_, group_.zeros + i);
    }
  }

  GroupScales group_;
  const std::byte* at_;
  IntegerFormat format_;
  size_t blocks_per_group_;
  size_t left_in_group_;
  float excess_;
};

// Scales a super-block's integer sums, and adds them to `before` from `channel` on.
template <Zero kZero, size_t kRows, size_t kVectors>
[[gnu::always_inline]] inline void add_totals(const Words (&totals)[kRows][kVectors],
                                              const GroupScales& group,
                                              const ActivationSuperBlock* x, size_t channel,
                                              const float* before, float* sums) {
#pragma GCC unroll 8
  for (size_t r = 0; r < kRows; ++r) {
    const InputScales input(x[r]);
#pragma GCC unroll 16
    for (size_t v = 0; v < kVectors; ++v) {
      const size_t at = channel + v * kLanes;
      const size_t place = r * kPanelWidth + at;
      store(add_dot<kZero>(totals[r][v], group, at, input, load(before + place)), sums + place);
    }
  }
}

// Calls use(row, vector) for each sum of a tile.
template <size_t kRows, size_t kVectors, typename Use>
[[gnu::always_inline]] inline void each_in_tile(const Use& use) {
#pragma GCC unroll 32
  for (size_t i = 0; i < kRows * kVectors; ++i) use(i / kVectors, i % kVectors);
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
