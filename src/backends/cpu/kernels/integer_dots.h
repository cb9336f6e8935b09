#pragma once

#include "backends/cpu/kernels/vec.h"

// Ways to sum the products of a block's codes. The sum is exact, so each instruction set may take
// whichever is fastest.
namespace isoline::backends::cpu::ISOLINE_ISA {

// One step along a block is four elements, the bytes of a lane.
inline constexpr size_t kStepLength = 4;

// FP4 values, doubled and raised by 12, are small whole numbers.
inline constexpr int32_t kFp4Zero = 12;
inline constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                           12, 11, 10, 9,  8,  6,  4,  0};

// Straight into 32 bits.
template <Code kCode>
struct ByteDot {
  static constexpr bool kNibbles = kCode != Code::kUint8;
  static constexpr size_t kLength = quant_block_length(kCode);
  static constexpr size_t kBlockBytes = kLength * kPanelWidth / (kNibbles ? 2 : 1);
  static constexpr size_t kTileSums = kAccumulators;
  // What weights() takes off a code, and the zero of a symmetric format after that.
  static constexpr int32_t kBias = !kNibbles && kSignedWeights ? 128 : 0;
  static constexpr int32_t kZero = (kCode == Code::kE2m1 ? kFp4Zero : middle_of(kCode)) - kBias;

  [[gnu::always_inline]] static Words weights(const std::byte* block, size_t step) {
    const auto stored =
        load_raw<Words>(block + step / (kNibbles ? 2 : 1) * kPanelWidth * kStepLength);
    if constexpr (!kNibbles) return kBias == 0 ? stored : stored ^ 0x8080'8080U;
    const Words nibbles = (step % 2 == 0 ? stored : stored >> 4U) & 0x0F0F'0F0FU;
    return kCode == Code::kE2m1 ? look_up_nibbles(nibbles, kFp4Levels) : nibbles;
  }

  static Words begin(Words start) { return start; }
  static Words end(Words sum, Words /*start*/) { return sum; }
#if !defined(ISOLINE_HAS_PAIR_DOT)
  static Words accumulate(Words w, Words x, Words sum) { return dot_bytes(w, x, sum); }
#endif
};

#if defined(ISOLINE_HAS_PAIR_DOT)

// A block of nibbles cannot overflow two sums of 16 bits.
template <Code kCode>
struct Dot : ByteDot<kCode> {
  static Words begin(Words /*start*/) { return Words{}; }
  static Words accumulate(Words w, Words x, Words sum) { return dot_in_pairs(w, x, sum); }
  static Words end(Words sum, Words start) { return add_pairs(sum, start); }
};

// One pair of bytes just fits, given how their inputs are rounded.
template <>
struct Dot<Code::kUint8> : ByteDot<Code::kUint8> {
  // With only 16 registers, a full tile leaves none for add_pairs' constant.
  static constexpr size_t kTileSums = kAccumulators > 12 ? kAccumulators : 8;

  static Words accumulate(Words w, Words x, Words sum) {
    return add_pairs(dot_in_pairs(w, x, Words{}), sum);
  }
};

#else

template <Code kCode>
using Dot = ByteDot<kCode>;

#endif

}  // namespace isoline::backends::cpu::ISOLINE_ISA
