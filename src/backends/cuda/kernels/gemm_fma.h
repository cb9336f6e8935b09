#pragma once

#include "backends/cuda/kernels/gemm_pipeline.h"

// Matmuls of float weights with the CPU's bits: each output is one chain of fused multiply-adds.
namespace isoline::backends::cuda::kernels {

// One warp's part of a tile: a few tokens, and for each lane a channel in every 32.
template <GemmFamily kFamily, uint32_t kVariant>
class FmaWarp {
 public:
  using Pipeline = GemmPipeline<kFamily, kVariant>;

  ISOLINE_DEVICE explicit FmaWarp(const MatrixLayout& layout)
      : layout_(layout), first_token_(warp_index() * kTokens) {}

  ISOLINE_DEVICE void consume(const typename Pipeline::Stage& stage) {
    const uint32_t record = stage.at;
    ISOLINE_NO_UNROLL
    for (uint32_t piece = 0; piece < kRowBytes / 16; ++piece) {
      multiply_piece(record, piece);
      if (kIsFp8 && piece % 2 == 1 && groups_.ends_group(layout_)) scale_group(record, piece / 2);
    }
  }

  ISOLINE_DEVICE void put_sums() const {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kChannels * kTokens; ++i) {
      const uint32_t channel = i / kTokens;
      Pipeline::put_sum(first_token_ + i % kTokens, channel * kWarpSize + lane_index(),
                        (kIsFp8 ? scaled_sums_ : sums_)[channel][i % kTokens]);
    }
  }

 private:
  static constexpr WeightKind kKind = kFamily.kind;
  static constexpr bool kIsFp8 = kKind == WeightKind::kE4m3;
  static constexpr uint32_t kOddFirst = kIsFp8 || kKind == WeightKind::kBf16 ? 1 : 0;
  static constexpr uint32_t kPiecePlaces = record_places(kKind) / 8;
  static constexpr uint32_t kChannels = Pipeline::kChannels / kWarpSize;
  static constexpr uint32_t kTokens = Pipeline::kTokens / Pipeline::kTokenWarps;

  ISOLINE_DEVICE static uint32_t strip_at(uint32_t record, uint32_t channel) {
    return record + Pipeline::strip_at(2 * channel + lane_index() / kStripChannels);
  }

  ISOLINE_DEVICE static float weight_of(const Words4& piece, uint32_t place) {
    const uint32_t bit = bit_of_place(kKind, place);
    const uint32_t bits = piece[bit / 32] >> (bit % 32);
    if constexpr (kIsFp8) return widen_e4m3_over_256(bits);
    if constexpr (kKind == WeightKind::kF32) return float_of(bits);
    return widen(kKind == WeightKind::kBf16 ? DType::kBf16 : DType::kF16, bits);
  }

  ISOLINE_DEVICE void multiply_piece(uint32_t record, uint32_t piece) {
    Words4 weights[kChannels];
    ISOLINE_UNROLL
    for (uint32_t channel = 0; channel < kChannels; ++channel) {
      weights[channel] = load_shared<Words4>(strip_at(record, channel) +
                                             swizzled(lane_index() % kStripChannels, piece));
    }
    ISOLINE_UNROLL
    for (uint32_t first = 0; first < kPiecePlaces; first += 4) {
      const uint32_t x_piece = (piece * kPiecePlaces + first) / 4;
      ISOLINE_UNROLL
      for (uint32_t token = 0; token < kTokens; ++token) {
        const auto x = load_shared<Floats4>(record + Pipeline::slab_at(x_piece / 8) +
                                            swizzled(first_token_ + token, x_piece % 8));
        ISOLINE_UNROLL
        for (uint32_t i = 0; i < 4 * kChannels; ++i) {
          const uint32_t k = i / kChannels ^ kOddFirst;
          float& sum = sums_[i % kChannels][token];
          sum = fmaf(weight_of(weights[i % kChannels], first + k), x[k], sum);
        }
      }
    }
  }

  ISOLINE_DEVICE void scale_group(uint32_t record, uint32_t block) {
    const uint32_t row = lane_index() % kStripChannels;
    ISOLINE_UNROLL
    for (uint32_t channel = 0; channel < kChannels; ++channel) {
      const Floats2 pair =
          load_scales(layout_, layout_.scale_type, strip_at(record, channel), block, row % 8);
      const float scale = (row < 8 ? pair[0] : pair[1]) * scale_gain(kKind);
      ISOLINE_UNROLL
      for (uint32_t token = 0; token < kTokens; ++token) {
        scaled_sums_[channel][token] += sums_[channel][token] * scale;
        sums_[channel][token] = 0;
      }
    }
  }

  const MatrixLayout& layout_;
  uint32_t first_token_;
  float sums_[kChannels][kTokens] = {};
  float scaled_sums_[kChannels][kTokens] = {};  // FP8's, of the groups so far.
  GroupCounter groups_;
};

}  // namespace isoline::backends::cuda::kernels
