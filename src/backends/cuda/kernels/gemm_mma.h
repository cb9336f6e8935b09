#pragma once

#include "backends/cuda/kernels/codes.h"
#include "backends/cuda/kernels/gemm_pipeline.h"

// Matmuls on the tensor cores. Weights are operand A and tokens operand B, so up to 8 tokens cost
// the same as one, and decoding and prefill use the same instruction.
namespace isoline::backends::cuda::kernels {

// Bytes 1 and 3 of the word, exactly, over 256.
template <DType kType>
ISOLINE_DEVICE uint32_t widen_odd_bytes(uint32_t codes) {
  const uint32_t signs = codes & 0x8000'8000U;
  const uint32_t sizes = codes & 0x7F00'7F00U;
  if constexpr (kType == DType::kF16) return signs | sizes >> 1U;
  return multiply_bf16_pairs(signs | sizes >> 4U, 0x7780'7780U);  // 2^112
}

// An A fragment, from the codes of its upper and its lower row.
template <DType kType>
ISOLINE_DEVICE Words4 widen_e4m3(uint32_t upper, uint32_t lower) {
  return {widen_odd_bytes<kType>(upper << 8U), widen_odd_bytes<kType>(lower << 8U),
          widen_odd_bytes<kType>(upper), widen_odd_bytes<kType>(lower)};
}

// One warp's part of a tile: kStrips strips of weights by kOctets groups of 8 tokens. Element e of
// a lane's sums is channel lane / 4 + e / 2 * 8 and token lane % 4 * 2 + e % 2.
template <GemmFamily kFamily, uint32_t kVariant>
class MmaWarp {
 public:
  using Pipeline = GemmPipeline<kFamily, kVariant>;

  ISOLINE_DEVICE explicit MmaWarp(const MatrixLayout& layout)
      : layout_(layout),
        first_strip_(warp_index() % Pipeline::kChannelWarps * kStrips),
        first_token_(warp_index() / Pipeline::kChannelWarps * kOctets * 8) {}

  // In decoding a warp may have a scheduler to itself, and hides latency only between branches. So
  // all that depends on the layout is settled once for several units.
  ISOLINE_DEVICE void consume(uint32_t record) {
    if constexpr (kIsInteger) {
      ISOLINE_UNROLL
      for (uint32_t unit = 0; unit < kUnits; ++unit) {
        if (unit * kUnitBlocks % kScaledBlocks == 0) read_scales(record, unit * kUnitBlocks);
        multiply_integers(record, unit);
      }
    } else if (!kIsFp8 || layout_.groups_are_whole_records()) {
      if constexpr (kIsFp8) read_scales(record, 0);
      ISOLINE_UNROLL
      for (uint32_t unit = 0; unit < kUnits; ++unit) multiply_floats(record, unit);
      if (kIsFp8 && groups_.ends_group(layout_, kUnits)) scale_group();
    } else {
      ISOLINE_NO_UNROLL
      for (uint32_t unit = 0; unit < kUnits; ++unit) {
        read_scales(record, unit);
        multiply_floats(record, unit);
        if (groups_.ends_group(layout_)) scale_group();
      }
    }
  }

  ISOLINE_DEVICE void put_sums() const {
    for_each_sum([&](uint32_t strip, uint32_t octet, uint32_t e) {
      Pipeline::put_sum(first_token_ + octet * 8 + lane_index() % 4 * 2 + e % 2,
                        (first_strip_ + strip) * kStripChannels + lane_index() / 4 + e / 2 * 8,
                        sums_[strip][octet][e]);
    });
  }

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
  static constexpr uint32_t kStrips =
      Pipeline::kChannels / Pipeline::kChannelWarps / kStripChannels;
  static constexpr uint32_t kOctets = Pipeline::kTokens / Pipeline::kTokenWarps / 8;
  static constexpr bool kIsFp8 = kKind == WeightKind::kE4m3;
  // A *unit* is 64 bytes of each token's activations.
  static constexpr uint32_t kUnits = record_places(kKind) * (kIsInteger ? 1 : 2) / 64;
  static constexpr uint32_t kUnitBlocks = record_blocks(kKind) / kUnits;
  // The blocks whose scales are in registers at once.
  static constexpr uint32_t kScaledBlocks = !kIsInteger    ? 1
                                            : kStrips == 1 ? record_blocks(kKind)
                                                           : kUnitBlocks;

  // A lane's part of one strip's block of integers.
  struct Block {
    Words4 codes;
    Floats2 scales;
    Words2 zeros;
    Floats2 offsets;
  };

  template <typename Use>
  ISOLINE_DEVICE static void for_each_sum(Use use) {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kStrips * kOctets * 4; ++i)
      use(i / 4 / kOctets, i / 4 % kOctets, i % 4);
  }

  ISOLINE_DEVICE uint32_t strip_at(uint32_t record, uint32_t strip) const {
    return record + Pipeline::strip_at(first_strip_ + strip);
  }

  ISOLINE_DEVICE Words4 load_activations(uint32_t record, uint32_t unit, uint32_t octet) const {
    const uint32_t rows = Pipeline::slab_at(unit / 2) + (first_token_ + octet * 8) * kRowBytes;
    return load_b_fragments(record + rows, unit % 2 * 4);
  }

  ISOLINE_DEVICE void multiply_floats(uint32_t record, uint32_t unit) {
    Words4 weights[2][kStrips];
    ISOLINE_UNROLL
    for (uint32_t strip = 0; strip < kStrips; ++strip) {
      if constexpr (kIsFp8) {
        const Words4 codes = load_a_fragment(strip_at(record, strip), 2 * unit);
        weights[0][strip] = widen_e4m3<kType>(codes[0], codes[1]);
        weights[1][strip] = widen_e4m3<kType>(codes[2], codes[3]);
      } else {
        weights[0][strip] = load_a_fragment(strip_at(record, strip), 4 * unit);
        weights[1][strip] = load_a_fragment(strip_at(record, strip), 4 * unit + 2);
      }
    }
    ISOLINE_UNROLL
    for (uint32_t octet = 0; octet < kOctets; ++octet) {
      const Words4 x = load_activations(record, unit, octet);
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 2 * kStrips; ++i) {
        const uint32_t step = i / kStrips;
        const uint32_t strip = i % kStrips;
        mma<kType>(kIsFp8 ? group_sums_[strip][octet] : sums_[strip][octet], weights[step][strip],
                   x[2 * step], x[2 * step + 1]);
      }
    }
  }

  ISOLINE_DEVICE void scale_group() {
    for_each_sum([&](uint32_t strip, uint32_t octet, uint32_t e) {
      sums_[strip][octet][e] += group_sums_[strip][octet][e] * scales_[0][strip][e / 2];
      group_sums_[strip][octet][e] = 0;
    });
  }

  ISOLINE_DEVICE void read_scales(uint32_t record, uint32_t first_block) {
    if constexpr (kIsGguf) return read_gguf_scales(record, first_block);
    if (kKind == WeightKind::kFp4 && layout_.scale_type == DType::kE8m0)
      return read_scales(DType::kE8m0, record, first_block);
    switch (layout_.scale_type) {
      case DType::kF32: return read_scales(DType::kF32, record, first_block);
      case DType::kBf16: return read_scales(DType::kBf16, record, first_block);
      case DType::kF16: return read_scales(DType::kF16, record, first_block);
      default: return read_scales(DType::kE4m3, record, first_block);
    }
  }

  ISOLINE_DEVICE void read_scales(DType type, uint32_t record, uint32_t first_block) {
    constexpr float kGain = scale_gain(kKind);
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kScaledBlocks * kStrips; ++i) {
      const Floats2 scales = load_scales(layout_, type, strip_at(record, i % kStrips),
                                         first_block + i / kStrips, lane_index() / 4);
      scales_[i / kStrips][i % kStrips] =
          kGain == 1 ? scales : Floats2{scales[0] * kGain, scales[1] * kGain};
    }
  }

  ISOLINE_DEVICE void read_gguf_scales(uint32_t record, uint32_t first_block) {
    const auto read_all = [&](const auto& read) {
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kScaledBlocks * kStrips; ++i) {
        const uint32_t strip = strip_at(record, i % kStrips);
        const uint32_t index = scale_index(first_block + i / kStrips, lane_index() / 4);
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

  ISOLINE_DEVICE Words2 read_zeros(uint32_t record, uint32_t block, uint32_t strip) const {
    const uint32_t index = scale_index(block >> layout_.scale_shift, lane_index() / 4);
    const uint32_t pair = load_shared<uint16_t>(strip_at(record, strip) + layout_.zeros_at + index);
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
  ISOLINE_DEVICE void multiply_integers(uint32_t record, uint32_t unit) {
    constexpr bool kIsInt8 = kKind == WeightKind::kInt8;
    Words4 x[kOctets];
    Words4 codes[kStrips];
    Words4 high[kStrips] = {};
    ISOLINE_UNROLL
    for (uint32_t octet = 0; octet < kOctets; ++octet)
      x[octet] = load_activations(record, unit, octet);
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kUnitBlocks; ++i) {
      const uint32_t block = unit * kUnitBlocks + i;
      Block weights[kStrips];
      ISOLINE_UNROLL
      for (uint32_t strip = 0; strip < kStrips; ++strip) {
        if (kIsInt8 || i == 0) {
          codes[strip] = load_a_fragment(strip_at(record, strip), 2 * (kIsInt8 ? block : unit));
        }
        if (kHighBits > 0 && i == 0) {
          const uint32_t plane = kCodeBytes + 2 * unit * kHighBits / 8 * kPlaneBytes;
          high[strip] = load_shared<Words4>(strip_at(record, strip) + plane + 16 * lane_index());
        }
        weights[strip] = {unpack(codes[strip], high[strip], unit, i),
                          scales_[block % kScaledBlocks][strip],
                          kHasZeros ? read_zeros(record, block, strip) : Words2{},
                          offsets_[block % kScaledBlocks][strip]};
      }
      ISOLINE_UNROLL
      for (uint32_t octet = 0; octet < kOctets; ++octet) {
        const uint32_t token = first_token_ + octet * 8 + lane_index() % 4 * 2;
        const Words2 tokens[] = {
            load_shared<Words2>(record + Pipeline::block_scale_at(token, block)),
            load_shared<Words2>(record + Pipeline::block_scale_at(token + 1, block))};
        ISOLINE_UNROLL
        for (uint32_t strip = 0; strip < kStrips; ++strip) {
          add_block(weights[strip], x[octet], i, tokens, sums_[strip][octet]);
        }
      }
    }
  }

  // The integer sum starts from kShifterBits, so a subtraction makes it a float.
  ISOLINE_DEVICE static void add_block(const Block& weights, const Words4& x, uint32_t block,
                                       const Words2 (&tokens)[2], Floats4& sums) {
    Words4 dots;
    ISOLINE_UNROLL
    for (uint32_t e = 0; e < 4; ++e) {
      const uint32_t start = kHasOffsets ? kShifterBits : tokens[e % 2][1];
      dots[e] = kHasZeros ? weights.zeros[e / 2] * start + kShifterBits : start;
    }
    if constexpr (kHasShortBlocks) {
      mma_bytes(dots, weights.codes[0], weights.codes[1], x[block]);
    } else {
      mma_bytes(dots, weights.codes, x[2 * block], x[2 * block + 1]);
    }
    ISOLINE_UNROLL
    for (uint32_t e = 0; e < 4; ++e) {
      const float scale = weights.scales[e / 2] * float_of(tokens[e % 2][0]);
      sums[e] = fmaf(float_of(dots[e]) - float_of(kShifterBits), scale, sums[e]);
      if constexpr (kHasOffsets)
        sums[e] = fmaf(weights.offsets[e / 2], float_of(tokens[e % 2][1]), sums[e]);
    }
  }

  const MatrixLayout& layout_;
  uint32_t first_strip_;
  uint32_t first_token_;
  Floats4 sums_[kStrips][kOctets] = {};
  Floats4 group_sums_[kStrips][kOctets] = {};  // FP8's, not yet scaled.
  GroupCounter groups_;
  Floats2 scales_[kScaledBlocks][kStrips] = {};
  Floats2 offsets_[kScaledBlocks][kStrips] = {};
};

}  // namespace isoline::backends::cuda::kernels
