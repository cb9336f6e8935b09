#pragma once

#include "backends/cuda/kernels/gemm_warp.h"

namespace isoline::backends::cuda::kernels {

// For integers whose inputs have one scale for a super-block. Its sums stay in the tensor cores'
// integers, and are then scaled and added as on the CPU.
template <GemmFamily kFamily, typename Pipeline>
class SuperBlockWarp : public WarpSums<Pipeline> {
 public:
  using Stage = typename Pipeline::Stage;

  ISOLINE_DEVICE explicit SuperBlockWarp(const MatrixLayout& layout) : layout_(layout) {}

  ISOLINE_DEVICE void consume(const Stage& stage) {
    ISOLINE_UNROLL
    for (uint32_t unit = 0; unit < kBlocks / 2; ++unit) {
      multiply(stage, unit);
      const uint32_t end = 2 * (unit + 1);
      if (end % kPerScale == 0) scale(stage, end - kPerScale);
    }
    if (kBlocks < kPerScale && groups_.ends_group(layout_, kBlocks)) scale(stage, 0);
  }

 private:
  using Sums = WarpSums<Pipeline>;
  using Sums::first_strip_, Sums::sums_;
  using Sums::for_each_sum, Sums::load_activations, Sums::token_in;
  using Sums::kOctets, Sums::kStrips, Sums::kTokenColumns;

  static constexpr bool kIsInt8 = kFamily.kind == WeightKind::kInt8;
  static constexpr uint32_t kPerScale = kFamily.blocks_per_scale;
  // Nibbles have those of rotated_format, or else may have zero points.
  static constexpr bool kHasSubScales = !kIsInt8 && kPerScale == 8;
  static constexpr uint32_t kRecordBlocks = record_blocks(kFamily.kind);
  static constexpr uint32_t kBlocks = Pipeline::kRecordsAtOnce * kRecordBlocks;

  ISOLINE_DEVICE uint32_t strip_at(const Stage& stage, uint32_t block, uint32_t strip) const {
    return stage.strip_at(first_strip_ + strip, block / kRecordBlocks);
  }

  // A byte for each of the lane's two channels.
  ISOLINE_DEVICE static Words2 load_bytes(uint32_t at, uint32_t slot) {
    const uint32_t pair = load_shared<uint16_t>(at + scale_index(slot, lane_index() / 4));
    return {pair & 0xFFU, pair >> 8U};
  }

  // (nibble - 8) * sub-scale + 128 is a byte, so four at once can be computed in a word.
  ISOLINE_DEVICE Words4 unpack(Words4 codes, uint32_t record, uint32_t block) const {
    const Words2 stored =
        kHasSubScales ? load_bytes(record + layout_.sub_scales_at, block) : Words2{};
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 4; ++i) {
      codes[i] = codes[i] >> (block % 2 * 4) & 0x0F0F'0F0FU;
      const uint32_t sub_scale = stored[i % 2] - 128;
      if (kHasSubScales)
        codes[i] = codes[i] * sub_scale + (0x8080'8080U - sub_scale * 0x0808'0808U);
    }
    return codes;
  }

  ISOLINE_DEVICE void multiply(const Stage& stage, uint32_t unit) {
    const uint32_t first = 2 * unit % kRecordBlocks;
    Words4 weights[2][kStrips];
    ISOLINE_UNROLL
    for (uint32_t strip = 0; strip < kStrips; ++strip) {
      const uint32_t record = strip_at(stage, 2 * unit, strip);
      const Words4 codes = load_a_fragment(record, kIsInt8 ? 2 * first : first);
      weights[0][strip] = kIsInt8 ? codes : unpack(codes, record, first);
      weights[1][strip] =
          kIsInt8 ? load_a_fragment(record, 2 * first + 2) : unpack(codes, record, first + 1);
    }
    ISOLINE_UNROLL
    for (uint32_t octet = 0; octet < kOctets; ++octet) {
      const Words4 x = load_activations(stage, unit, octet);
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 2 * kStrips; ++i) {
        const uint32_t block = i / kStrips;
        mma_bytes(dots_[i % kStrips][octet], weights[block][i % kStrips], x[2 * block],
                  x[2 * block + 1]);
      }
    }
  }

  // `block` is any of the super-block's in this stage.
  ISOLINE_DEVICE void scale(const Stage& stage, uint32_t block) {
    constexpr uint32_t kZero = kIsInt8 || kHasSubScales ? 128 : 8;
    const DType type = kZero == 128 ? DType::kBf16 : layout_.scale_type;
    const uint32_t own = block % kRecordBlocks;
    Floats2 scales[kStrips];
    Words2 zeros[kStrips];
    ISOLINE_UNROLL
    for (uint32_t strip = 0; strip < kStrips; ++strip) {
      const uint32_t record = strip_at(stage, block, strip);
      scales[strip] = load_scales(layout_, type, record, own, lane_index() / 4);
      zeros[strip] = kZero == 8 && layout_.zero == Zero::kStored
                         ? load_bytes(record + layout_.zeros_at, own >> layout_.scale_shift)
                         : Words2{kZero, kZero};
    }
    Words2 tokens[kOctets][2];
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2 * kOctets; i += kTokenColumns) {
      const uint32_t token = token_in(i / 2, lane_index() % 4 * 2 + i % 2);
      tokens[i / 2][i % 2] = load_shared<Words2>(stage.block_scale_at(token, block));
    }
    // A dot is below 2^22 in size, so kShifterBits turn it into a float.
    for_each_sum([&](uint32_t strip, uint32_t octet, uint32_t e) {
      const Words2 token = tokens[octet][e % 2];
      const uint32_t dot = dots_[strip][octet][e] + zeros[strip][e / 2] * token[1] + kShifterBits;
      sums_[strip][octet][e] =
          fmaf(float_of(dot) - float_of(kShifterBits), scales[strip][e / 2] * float_of(token[0]),
               sums_[strip][octet][e]);
    });
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kStrips * kOctets; ++i) dots_[i / kOctets][i % kOctets] = {};
  }

  const MatrixLayout& layout_;
  Words4 dots_[kStrips][kOctets] = {};
  GroupCounter groups_;
};

}  // namespace isoline::backends::cuda::kernels
