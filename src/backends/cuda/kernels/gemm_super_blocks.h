#pragma once

#include "backends/cuda/kernels/gemm_warp.h"

namespace isoline::backends::cuda::kernels {

// For integers whose inputs have one scale for a super-block. Its sums stay in the tensor cores'
// integers, and are then scaled and added as on the CPU. A lane has two channels of a record.
template <GemmFamily kFamily>
struct SuperBlocks {
  static constexpr bool kIsInt8 = kFamily.kind == WeightKind::kInt8;
  static constexpr uint32_t kBlocks = kFamily.blocks_per_scale;
  // Nibbles have those of rotated_format, or else may have zero points.
  static constexpr bool kHasSubScales = !kIsInt8 && kBlocks == 8;
  static constexpr uint32_t kZero = kIsInt8 || kHasSubScales ? 128 : 8;

  // A byte for each channel.
  ISOLINE_DEVICE static Words2 load_bytes(uint32_t at, uint32_t slot) {
    const uint32_t first = at + scale_index(slot, lane_index() / 4);
    return {load_shared<uint8_t>(first), load_shared<uint8_t>(first + 1)};
  }

  // The A fragments of an even block and the next. (nibble - 8) * sub-scale + 128 is a byte, so
  // four at once can be computed in a word.
  ISOLINE_DEVICE static void unpack(const MatrixLayout& layout, uint32_t record, uint32_t block,
                                    Words4& even, Words4& odd) {
    even = load_a_fragment(record, kIsInt8 ? 2 * block : block);
    odd = kIsInt8 ? load_a_fragment(record, 2 * block + 2) : even;
    const auto widen_nibbles = [&](Words4& codes, uint32_t half) {
      const Words2 stored =
          kHasSubScales ? load_bytes(record + layout.sub_scales_at, block + half) : Words2{};
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 4; ++i) {
        codes[i] = codes[i] >> (half * 4) & 0x0F0F'0F0FU;
        const uint32_t sub_scale = stored[i % 2] - 128;
        if (kHasSubScales)
          codes[i] = codes[i] * sub_scale + (0x8080'8080U - sub_scale * 0x0808'0808U);
      }
    };
    if constexpr (!kIsInt8) {
      widen_nibbles(even, 0);
      widen_nibbles(odd, 1);
    }
  }

  struct Scales {
    Scales() = default;
    // `block` is any of the super-block's in this record.
    ISOLINE_DEVICE Scales(const MatrixLayout& layout, uint32_t record, uint32_t block)
        : scales(load_scales(layout, kZero == 128 ? DType::kBf16 : layout.scale_type, record,
                             kZero == 128 ? 0 : block, lane_index() / 4)),
          zeros(kZero == 8 && layout.zero == Zero::kStored
                    ? load_bytes(record + layout.zeros_at, block >> layout.scale_shift)
                    : Words2{kZero, kZero}) {}

    // The two factors of a term. `token` is a BlockScale. A dot is below 2^22 in size, so
    // kShifterBits turn it into a float.
    ISOLINE_DEVICE Floats2 term_of(uint32_t dot, uint32_t channel, Words2 token) const {
      const uint32_t shifted = dot + (zeros[channel] * token[1] + kShifterBits);
      return {float_of(shifted) - float_of(kShifterBits), scales[channel] * float_of(token[0])};
    }

    Floats2 scales;
    Words2 zeros;
  };
};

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
      if (end % Format::kBlocks == 0) scale(stage, end - Format::kBlocks);
    }
    if (kBlocks < Format::kBlocks && groups_.ends_group(layout_, kBlocks)) scale(stage, 0);
  }

 protected:
  using Sums = WarpSums<Pipeline>;
  using Sums::first_strip_, Sums::sums_;
  using Sums::for_each_sum, Sums::load_activations, Sums::token_in;
  using Sums::kOctets, Sums::kStrips, Sums::kTokenColumns;

 private:
  using Format = SuperBlocks<kFamily>;
  static constexpr uint32_t kRecordBlocks = record_blocks(kFamily.kind);
  static constexpr uint32_t kBlocks = Pipeline::kRecordsAtOnce * kRecordBlocks;

  ISOLINE_DEVICE uint32_t strip_at(const Stage& stage, uint32_t block, uint32_t strip) const {
    return stage.strip_at(first_strip_ + strip, block / kRecordBlocks);
  }

  ISOLINE_DEVICE void multiply(const Stage& stage, uint32_t unit) {
    Words4 weights[2][kStrips];
    ISOLINE_UNROLL
    for (uint32_t strip = 0; strip < kStrips; ++strip) {
      Format::unpack(layout_, strip_at(stage, 2 * unit, strip), 2 * unit % kRecordBlocks,
                     weights[0][strip], weights[1][strip]);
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
    typename Format::Scales scales[kStrips];
    ISOLINE_UNROLL
    for (uint32_t strip = 0; strip < kStrips; ++strip) {
      scales[strip] = {layout_, strip_at(stage, block, strip), block % kRecordBlocks};
    }
    Words2 tokens[kOctets][2];
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2 * kOctets; i += kTokenColumns) {
      const uint32_t token = token_in(i / 2, lane_index() % 4 * 2 + i % 2);
      tokens[i / 2][i % 2] = load_shared<Words2>(stage.block_scale_at(token, block));
    }
    for_each_sum([&](uint32_t strip, uint32_t octet, uint32_t e) {
      const Floats2 term =
          scales[strip].term_of(dots_[strip][octet][e], e / 2, tokens[octet][e % 2]);
      this->add_term(block / Format::kBlocks, sums_[strip][octet][e], e, term[0], term[1]);
    });
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kStrips * kOctets; ++i) dots_[i / kOctets][i % kOctets] = {};
  }

  const MatrixLayout& layout_;
  Words4 dots_[kStrips][kOctets] = {};
  GroupCounter groups_;
};

}  // namespace isoline::backends::cuda::kernels
