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

// A copy, since kernels share no symbol with other code.
inline constexpr auto kOwnIq4Levels = checkpoint::kIq4Levels;
inline constexpr const uint8_t* kIq4Levels = kOwnIq4Levels.data();

// What a weight's value lacks beside its scale.
enum class Zero : uint8_t { kMiddle, kStored, kOffset };

// Each lane's sub-scale in both of its halves.
[[gnu::always_inline]] inline Shorts load_sub_scales(const std::byte* stored) {
  const Words bytes = load_bytes(stored);
  return reinterpret_cast<Shorts>(bytes | bytes << 16U) - checkpoint::kSubScaleZero;
}

#if defined(ISOLINE_HAS_PAIR_DOT)

inline constexpr Words kPairOfOnes = Words{} + 0x1'0001U;

// A block of nibbles cannot overflow two sums of 16 bits.
struct NibbleSum {
  static constexpr size_t kTileSums = kAccumulators;

  static Words begin(Words /*start*/) { return Words{}; }
  static Words accumulate(Words w, Words x, Words sum) { return dot_in_pairs(w, x, sum); }
  static Words end(Words sum, Words start) { return add_pairs(sum, kPairOfOnes, start); }

  // Within a super-block a sum begins as its block's start, which fits one of the two halves.
  static constexpr uint32_t kStartMask = 0xFFFF;
  static Words sub_scales(const std::byte* stored) {
    return reinterpret_cast<Words>(load_sub_scales(stored));
  }
  static Words add_scaled(Words sum, Words sub_scales, Words total) {
    return add_pairs(sum, sub_scales, total);
  }
};

// Of wider weights one pair fits, and of bytes only just, given how their inputs are rounded.
struct ByteSum {
  // With only 16 registers, a full tile leaves none for add_pairs' constant.
  static constexpr size_t kTileSums = kAccumulators > 12 ? kAccumulators : 8;

  static Words begin(Words start) { return start; }
  static Words accumulate(Words w, Words x, Words sum) {
    return add_pairs(dot_in_pairs(w, x, Words{}), kPairOfOnes, sum);
  }
  static Words end(Words sum, Words /*start*/) { return sum; }
};

#else

// Straight into 32 bits.
struct ByteSum {
  static constexpr size_t kTileSums = kAccumulators;

  static Words begin(Words start) { return start; }
  static Words accumulate(Words w, Words x, Words sum) { return dot_bytes(w, x, sum); }
  static Words end(Words sum, Words /*start*/) { return sum; }

  static constexpr uint32_t kStartMask = 0xFFFF'FFFF;
  static Words sub_scales(const std::byte* stored) {
    return load_bytes(stored) - checkpoint::kSubScaleZero;
  }
  static Words add_scaled(Words sum, Words sub_scales, Words total) {
    return total + sum * sub_scales;
  }
};
using NibbleSum = ByteSum;

#endif

template <Code kCode>
using SumFor =
    std::conditional_t<limits_pairs(kCode) || (high_bits_of(kCode) > 0), ByteSum, NibbleSum>;

// Reads a block as it is stored.
template <Code kCode>
struct Dot : SumFor<kCode> {
  static constexpr bool kIsStored = true;
  static constexpr bool kNibbles = low_bits_of(kCode) == 4;
  static constexpr size_t kHighBits = high_bits_of(kCode);
  static constexpr size_t kLength = quant_block_length(kCode);
  static constexpr size_t kSteps = kLength / kStepLength;
  static constexpr size_t kLowBytes = kLength * kPanelWidth / (kNibbles ? 2 : 1);
  static constexpr size_t kBlockBytes = kLowBytes + kLength * kPanelWidth * kHighBits / 8;
  // What weights() takes off a code, and the zero of a symmetric format after that.
  static constexpr int32_t kBias = limits_pairs(kCode) && kSignedWeights ? 128 : 0;
  static constexpr int32_t kZero =
      (kCode == Code::kE2m1 ? kFp4Zero : (kCode == Code::kIq4 ? 128 : middle_of(kCode))) - kBias;

  // Step `step` of the steps from `first` on, which is even for nibbles.
  [[gnu::always_inline]] static Words weights(const std::byte* block, size_t first, size_t step) {
    constexpr size_t kPerByte = kNibbles ? 2 : 1;
    auto codes =
        load_raw<Words>(block + (first / kPerByte + step / kPerByte) * kPanelWidth * kStepLength);
    if constexpr (kNibbles) codes = (step % 2 == 0 ? codes : codes >> 4U) & 0x0F0F'0F0FU;
    if constexpr (kCode == Code::kE2m1) codes = look_up_nibbles(codes, kFp4Levels);
    if constexpr (kCode == Code::kIq4) codes = look_up_nibbles(codes, kIq4Levels);
    if constexpr (kHighBits > 0) {
      constexpr uint32_t kMask = ((1U << kHighBits) - 1) * 0x1010'1010U;
      const auto high = load_raw<Words>(block + kLowBytes);
      const size_t bit = (first + step) * kHighBits;
      codes |= (bit < 4 ? high << (4 - bit) : high >> (bit - 4)) & kMask;
    }
    return kBias == 0 ? codes : codes ^ 0x8080'8080U;
  }
};

// Reads a block whose weights have been written out, a byte each. Many codes share one of these.
template <typename Sum, size_t kLength>
struct UnpackedDot : Sum {
  static constexpr bool kIsStored = false;
  static constexpr bool kNibbles = false;
  static constexpr size_t kHighBits = 0;
  static constexpr size_t kSteps = kLength / kStepLength;
  static constexpr size_t kBlockBytes = kLength * kPanelWidth;

  [[gnu::always_inline]] static Words weights(const std::byte* block, size_t first, size_t step) {
    return load_raw<Words>(block + (first + step) * kPanelWidth * kStepLength);
  }
};

// The first row of a block, or of a super-block.
template <typename Block = ActivationBlock>
const Block* inputs_of(const QuantGemmArgs& args, size_t index) {
  return static_cast<const Block*>(args.x) + index * args.x_stride;
}

// Calls use<code, zero>().
template <typename Use>
void with_format(IntegerFormat format, const Use& use) {
  const auto with = [&]<Code kCode, Zero kOther = Zero::kMiddle>(bool is_other = false) {
    is_other ? use.template operator()<kCode, kOther>()
             : use.template operator()<kCode, Zero::kMiddle>();
  };
  switch (format.code) {
    case Code::kE2m1: return with.template operator()<Code::kE2m1>();
    case Code::kIq4: return with.template operator()<Code::kIq4>();
    case Code::kUint6: return with.template operator()<Code::kUint6>();
    case Code::kUint3:
      return with.template operator()<Code::kUint3, Zero::kOffset>(format.has_offsets);
    case Code::kUint5:
      return with.template operator()<Code::kUint5, Zero::kOffset>(format.has_offsets);
    case Code::kUint4:
      if (format.has_offsets) return use.template operator()<Code::kUint4, Zero::kOffset>();
      return with.template operator()<Code::kUint4, Zero::kStored>(format.has_zeros);
    default: return with.template operator()<Code::kUint8, Zero::kStored>(format.has_zeros);
  }
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
