#pragma once

#include <algorithm>

#include "backends/cuda/kernels/codes.h"
#include "backends/cuda/kernels/gemm_warp.h"

namespace isoline::backends::cuda::kernels {

// Bytes kFirst and kFirst + 2 of the word, exactly, over 256.
template <DType kType, uint32_t kFirst>
ISOLINE_DEVICE uint32_t widen_pair(uint32_t codes) {
  const uint32_t halves = extend_signs<kFirst>(codes);
  if constexpr (kType == DType::kF16) return halves << 7U & 0xBF80'BF80U;
  return multiply_bf16_pairs(halves << 4U & 0x87F0'87F0U, 0x7780'7780U);  // 2^112
}

// An A fragment, from the codes of its upper and its lower row.
template <DType kType>
ISOLINE_DEVICE Words4 widen_e4m3(uint32_t upper, uint32_t lower) {
  return {widen_pair<kType, 0>(upper), widen_pair<kType, 0>(lower), widen_pair<kType, 1>(upper),
          widen_pair<kType, 1>(lower)};
}

// For floats, and for integers with a scale for each block.
template <GemmFamily kFamily, typename Pipeline>
class MmaWarp : public WarpSums<Pipeline> {
 public:
  using Stage = typename Pipeline::Stage;

  ISOLINE_DEVICE explicit MmaWarp(const MatrixLayout& layout) : layout_(layout) {}

  // In decoding a warp may have a scheduler to itself, and hides latency only between branches. So
  // all that depends on the layout is settled once for several units.
  ISOLINE_DEVICE void consume(const Stage& stage) {
    if constexpr (kIsInteger) {
      ISOLINE_UNROLL
      for (uint32_t unit = 0; unit < kUnits; ++unit) {
        if (unit * kUnitBlocks % kScaledBlocks == 0) read_scales(stage, unit * kUnitBlocks);
        multiply_integers(stage, unit);
      }
    } else if (!kIsFp8 || layout_.blocks_per_group % kUnits == 0 ||
               layout_.blocks_per_group >= layout_.blocks) {
      ISOLINE_UNROLL
      for (uint32_t unit = 0; unit < kUnits; ++unit) multiply_floats(stage, unit);
      if (kIsFp8 && groups_.ends_group(layout_, kUnits)) scale_group(stage, 0);
    } else if (kRecords > 1 && layout_.blocks_per_group == kRecordUnits) {
      Floats2 scales[kRecords][kStrips];
      with_scale_type([&](DType type) {
        ISOLINE_UNROLL
        for (uint32_t i = 0; i < kRecords * kStrips; ++i) {
          scales[i / kStrips][i % kStrips] =
              scales_of(type, stage, i / kStrips * kRecordBlocks, i % kStrips);
        }
      });
      ISOLINE_UNROLL
      for (uint32_t unit = 0; unit < kUnits; ++unit) {
        multiply_floats(stage, unit);
        if ((unit + 1) % kRecordUnits == 0) add_group(scales[unit / kRecordUnits]);
      }
    } else {
      ISOLINE_NO_UNROLL
      for (uint32_t unit = 0; unit < kUnits; ++unit) {
        multiply_floats(stage, unit);
        if (groups_.ends_group(layout_)) scale_group(stage, unit);
      }
    }
  }

 protected:
  using Sums = WarpSums<Pipeline>;
  using Sums::first_strip_, Sums::sums_;
  using Sums::for_each_sum, Sums::load_activations, Sums::token_in;
  using Sums::kOctets, Sums::kStrips, Sums::kTokenColumns;

 private:
  static constexpr WeightKind kKind = kFamily.kind;
  static constexpr bool kIsInteger = takes_integers(kKind);
  static constexpr bool kHasZeros = kFamily.zero == Zero::kStored;
  static constexpr bool kHasOffsets = kFamily.zero == Zero::kOffset;
  // These have F16 scales, and may have sub-scales.
  static constexpr bool kIsGguf = kHasOffsets || kKind > WeightKind::kFp4;
  static constexpr uint32_t kHighBits = high_bits_of(kKind);
  static constexpr bool kHasShortBlocks = block_places(kKind) == 16;
  static constexpr DType kType = operand_type(kFamily);
  static constexpr bool kIsFp8 = kKind == WeightKind::kE4m3;
  static constexpr uint32_t kRecordUnits = record_places(kKind) * (kIsInteger ? 1 : 2) / 64;
  static constexpr uint32_t kRecordBlocks = record_blocks(kKind);
  static constexpr uint32_t kRecords = Pipeline::kRecordsAtOnce;
  static constexpr uint32_t kUnits = kRecords * kRecordUnits;
  static constexpr uint32_t kUnitBlocks = kRecordBlocks / kRecordUnits;
  // The blocks whose scales are in registers at once.
  static constexpr uint32_t kScaledBlocks = !kIsInteger   ? 1
                                            : kStrips > 1 ? kUnitBlocks
                                                          : std::min(kRecords* kRecordBlocks,
                                                                     kHasOffsets ? 8U : 16U);

  // A lane's part of one strip's block of integers.
  struct Block {
    Words4 codes;
    Floats2 scales;
    Words2 zeros;
    Floats2 offsets;
  };

  ISOLINE_DEVICE uint32_t strip_at(const Stage& stage, uint32_t block, uint32_t strip) const {
    return stage.strip_at(first_strip_ + strip, block / kRecordBlocks);
  }

  ISOLINE_DEVICE void multiply_floats(const Stage& stage, uint32_t unit) {
    const uint32_t own = unit % kRecordUnits;
    Words4 weights[2][kStrips];
    ISOLINE_UNROLL
    for (uint32_t strip = 0; strip < kStrips; ++strip) {
      const uint32_t rows = stage.strip_at(first_strip_ + strip, unit / kRecordUnits);
      if constexpr (kIsFp8) {
        const Words4 codes = load_a_fragment(rows, 2 * own);
        weights[0][strip] = widen_e4m3<kType>(codes[0], codes[1]);
        weights[1][strip] = widen_e4m3<kType>(codes[2], codes[3]);
      } else {
        weights[0][strip] = load_a_fragment(rows, 4 * own);
        weights[1][strip] = load_a_fragment(rows, 4 * own + 2);
      }
    }
    ISOLINE_UNROLL
    for (uint32_t octet = 0; octet < kOctets; ++octet) {
      const Words4 x = load_activations(stage, unit, octet);
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 2 * kStrips; ++i) {
        const uint32_t step = i / kStrips;
        const uint32_t strip = i % kStrips;
        mma<kType>(kIsFp8 ? group_sums_[strip][octet] : sums_[strip][octet], weights[step][strip],
                   x[2 * step], x[2 * step + 1]);
      }
    }
  }

  ISOLINE_DEVICE void add_group(const Floats2 (&scales)[kStrips]) {
    for_each_sum([&](uint32_t strip, uint32_t octet, uint32_t e) {
      sums_[strip][octet][e] += group_sums_[strip][octet][e] * scales[strip][e / 2];
      group_sums_[strip][octet][e] = 0;
    });
  }
  ISOLINE_DEVICE void scale_group(const Stage& stage, uint32_t block) {
    read_scales(stage, block);
    add_group(scales_[0]);
  }

  template <typename Use>
  ISOLINE_DEVICE void with_scale_type(Use use) const {
    if (kKind == WeightKind::kFp4 && layout_.scale_type == DType::kE8m0) return use(DType::kE8m0);
    switch (layout_.scale_type) {
      case DType::kF32: return use(DType::kF32);
      case DType::kBf16: return use(DType::kBf16);
      case DType::kF16: return use(DType::kF16);
      default: return use(DType::kE4m3);
    }
  }

  ISOLINE_DEVICE Floats2 scales_of(DType type, const Stage& stage, uint32_t block,
                                   uint32_t strip) const {
    constexpr float kGain = scale_gain(kKind);
    const Floats2 scales = load_scales(layout_, type, strip_at(stage, block, strip),
                                       block % kRecordBlocks, lane_index() / 4);
    return kGain == 1 ? scales : Floats2{scales[0] * kGain, scales[1] * kGain};
  }

  ISOLINE_DEVICE void read_scales(const Stage& stage, uint32_t first_block) {
    if constexpr (kIsGguf) return read_gguf_scales(stage, first_block);
    with_scale_type([&](DType type) {
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kScaledBlocks * kStrips; ++i) {
        scales_[i / kStrips][i % kStrips] =
            scales_of(type, stage, first_block + i / kStrips, i % kStrips);
      }
    });
  }

  ISOLINE_DEVICE void read_gguf_scales(const Stage& stage, uint32_t first_block) {
    const auto read_all = [&](const auto& read) {
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kScaledBlocks * kStrips; ++i) {
        const uint32_t block = first_block + i / kStrips;
        const uint32_t strip = strip_at(stage, block, i % kStrips);
        const uint32_t index = scale_index(block % kRecordBlocks, lane_index() / 4);
        scales_[i / kStrips][i % kStrips] =
            read(strip + scales_at(kKind), strip + layout_.sub_scales_at, index);
        if constexpr (kHasOffsets) {
          offsets_[i / kStrips][i % kStrips] =
              read(strip + layout_.zeros_at, strip + layout_.sub_offsets_at(), index);
        }
      }
    };
    const auto halves = [](uint32_t floats, uint32_t /*bytes*/, uint32_t index) {
      const auto pair = load_shared<uint32_t>(floats + 2 * index);
      return Floats2{widen(DType::kF16, pair), widen(DType::kF16, pair >> 16U)};
    };
    if (layout_.sub_scales_at == 0) return read_all(halves);
    read_all([&](uint32_t floats, uint32_t bytes, uint32_t index) {
      const Floats2 shared = halves(floats, 0, scale_index(0, lane_index() / 4));
      const uint32_t pair = load_shared<uint16_t>(bytes + index);
      return Floats2{shared[0] * value_of_sub_scale(pair & 0xFFU),
                     shared[1] * value_of_sub_scale(pair >> 8U)};
    });
  }

  ISOLINE_DEVICE Words2 read_zeros(const Stage& stage, uint32_t block, uint32_t strip) const {
    const uint32_t index =
        scale_index(block % kRecordBlocks >> layout_.scale_shift, lane_index() / 4);
    const uint32_t pair =
        load_shared<uint16_t>(strip_at(stage, block, strip) + layout_.zeros_at + index);
    return {pair & 0xFFU, pair >> 8U};
  }

  // The A fragment of one block of a unit, from the unit's codes and its plane of high bits.
  ISOLINE_DEVICE static Words4 unpack(const Words4& codes, const Words4& high, uint32_t unit,
                                      uint32_t block) {
    if constexpr (kKind == WeightKind::kInt8) return codes;
    const uint32_t run = kHasShortBlocks ? block / 2 : block;  // Of 32 places.
    Words4 bytes;
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 4; ++i) {
      bytes[i] = has_levels(kKind) ? look_up_levels(kKind, codes[2 * run + i % 2] >> (i / 2 * 16))
                                   : codes[i] >> (4 * run) & 0x0F0F'0F0FU;
      if constexpr (kHighBits > 0) {
        constexpr uint32_t kMask = ((1U << kHighBits) - 1) * 0x0101'0101U;
        bytes[i] |= (high[i] >> ((2 * unit + run) * kHighBits % 8) & kMask) << 4U;
      }
    }
    return kHasShortBlocks && block % 2 == 1 ? Words4{bytes[2], bytes[3]} : bytes;
  }

  // Each block's sum is exact, and is scaled and added as on the CPU.
  ISOLINE_DEVICE void multiply_integers(const Stage& stage, uint32_t unit) {
    const uint32_t own = unit % kRecordUnits;
    constexpr bool kIsInt8 = kKind == WeightKind::kInt8;
    Words4 x[kOctets];
    Words4 codes[kStrips];
    Words4 high[kStrips] = {};
    ISOLINE_UNROLL
    for (uint32_t octet = 0; octet < kOctets; ++octet)
      x[octet] = load_activations(stage, unit, octet);
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kUnitBlocks; ++i) {
      const uint32_t block = unit * kUnitBlocks + i;
      Block weights[kStrips];
      ISOLINE_UNROLL
      for (uint32_t strip = 0; strip < kStrips; ++strip) {
        const uint32_t rows = strip_at(stage, block, strip);
        if (kIsInt8 || i == 0) {
          codes[strip] = load_a_fragment(rows, 2 * (kIsInt8 ? block % kRecordBlocks : own));
        }
        if (kHighBits > 0 && i == 0) {
          const uint32_t plane = kCodeBytes + 2 * own * kHighBits / 8 * kPlaneBytes;
          high[strip] = load_shared<Words4>(rows + plane + 16 * lane_index());
        }
        weights[strip] = {unpack(codes[strip], high[strip], own, i),
                          scales_[block % kScaledBlocks][strip],
                          kHasZeros ? read_zeros(stage, block, strip) : Words2{},
                          offsets_[block % kScaledBlocks][strip]};
      }
      ISOLINE_UNROLL
      for (uint32_t octet = 0; octet < kOctets; ++octet) {
        Words2 tokens[2];
        ISOLINE_UNROLL
        for (uint32_t e = 0; e < 2; ++e) {
          const uint32_t token = token_in(octet, lane_index() % 4 * 2 + e - e % kTokenColumns);
          tokens[e] = load_shared<Words2>(stage.block_scale_at(token, block));
        }
        ISOLINE_UNROLL
        for (uint32_t strip = 0; strip < kStrips; ++strip) {
          add_block(weights[strip], x[octet], block, tokens, sums_[strip][octet]);
        }
      }
    }
  }

  // The integer sum starts from kShifterBits, so a subtraction makes it a float.
  ISOLINE_DEVICE void add_block(const Block& weights, const Words4& x, uint32_t block,
                                const Words2 (&tokens)[2], Floats4& sums) {
    const uint32_t own = block % kUnitBlocks;
    Words4 dots;
    ISOLINE_UNROLL
    for (uint32_t e = 0; e < 4; ++e) {
      const bool is_used = kHasZeros && e % kTokenColumns == 0;
      dots[e] = kShifterBits + (is_used ? weights.zeros[e / 2] * tokens[e % 2][1] : 0);
    }
    if constexpr (kHasShortBlocks) {
      mma_bytes(dots, weights.codes[0], weights.codes[1], x[own]);
    } else {
      mma_bytes(dots, weights.codes, x[2 * own], x[2 * own + 1]);
    }
    ISOLINE_UNROLL
    for (uint32_t e = 0; e < 4; e += kTokenColumns) {
      const float scale = weights.scales[e / 2] * float_of(tokens[e % 2][0]);
      const float zero = float_of(kHasZeros || kHasOffsets ? kShifterBits : tokens[e % 2][1]);
      this->add_term((kHasOffsets ? 2 : 1) * block, sums[e], e, float_of(dots[e]) - zero, scale);
      if constexpr (kHasOffsets) {
        this->add_term(2 * block + 1, sums[e], e, weights.offsets[e / 2],
                       float_of(tokens[e % 2][1]));
      }
    }
  }

  const MatrixLayout& layout_;
  Floats4 group_sums_[kStrips][kOctets] = {};  // FP8's, not yet scaled.
  GroupCounter groups_;
  Floats2 scales_[kScaledBlocks][kStrips] = {};
  Floats2 offsets_[kScaledBlocks][kStrips] = {};
};

}  // namespace isoline::backends::cuda::kernels
