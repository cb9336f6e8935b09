#pragma once

#include "backends/cuda/kernels/attention_fetch.h"
#include "backends/cuda/kernels/gemm_pipeline.h"

// The arithmetic of attention on the tensor cores, which prefill and decoding share so that they
// give the same bits. A warp takes 16 rows through one cache block. Hidden keys get a weight of
// exactly zero, so a row's bits do not depend on which other rows share its tile.
namespace isoline::backends::cuda::kernels {

inline constexpr uint32_t kKeyOctets = kCacheBlockTokens / 8;
// A thread has two rows, one in each *half* of the warp's.
using Scores = Floats4[kKeyOctets];
using KeyWeights = Words4[kCacheBlockTokens / 16];  // A fragments.

// Goes on with the scores over kColumns columns. The queries' slabs have kQueryRows rows.
template <DType kType, uint32_t kColumns, uint32_t kQueryRows>
ISOLINE_DEVICE void score_keys(uint32_t queries, uint32_t keys, Scores& scores) {
  ISOLINE_UNROLL
  for (uint32_t piece = 0; piece < kColumns / 8; piece += 4) {
    const uint32_t slab = piece / 8 * kRowBytes;
    const Words4 first = load_a_fragment(queries + slab * kQueryRows, piece % 8);
    const Words4 second = load_a_fragment(queries + slab * kQueryRows, piece % 8 + 2);
    ISOLINE_UNROLL
    for (uint32_t octet = 0; octet < kKeyOctets; ++octet) {
      const Words4 b =
          load_b_fragments(keys + slab * kCacheBlockTokens + octet * 8 * kRowBytes, piece % 8);
      mma<kType>(scores[octet], first, b[0], b[1]);
      mma<kType>(scores[octet], second, b[2], b[3]);
    }
  }
}

template <DType kType, uint32_t kOctets>
ISOLINE_DEVICE void add_values(const KeyWeights& weights, uint32_t values, uint32_t first_octet,
                               Floats4 (&sums)[kOctets]) {
  ISOLINE_UNROLL
  for (uint32_t step = 0; step < kCacheBlockTokens / 16; ++step) {
    ISOLINE_UNROLL
    for (uint32_t octet = 0; octet < kOctets; octet += 2) {
      const Words4 b = load_matrices_transposed(
          values + piece_at<kCacheBlockTokens>(step * 16 + lane_index() % 16,
                                               first_octet + octet + lane_index() / 16));
      mma<kType>(sums[octet], weights[step], b[0], b[1]);
      mma<kType>(sums[octet + 1], weights[step], b[2], b[3]);
    }
  }
}

template <DType kType>
ISOLINE_DEVICE void pack_weights(const Scores& weighed, KeyWeights& weights) {
  ISOLINE_UNROLL
  for (uint32_t i = 0; i < 2 * kKeyOctets; ++i) {
    weights[i / 4][i % 4] = pack<kType>(weighed[i / 2][i % 2 * 2], weighed[i / 2][i % 2 * 2 + 1]);
  }
}

// The keys that all rows of a tile see, whose blocks need no mask.
struct alignas(8) CommonKeys {
  CommonKeys() = default;
  ISOLINE_DEVICE explicit CommonKeys(const AttentionTask& task)
      : first(task.first_visible(task.tile.rows - 1)), last(task.last_visible(0)) {}

  ISOLINE_DEVICE bool cover(uint32_t first_key) const {
    return first_key >= first && first_key + kCacheBlockTokens - 1 <= last;
  }

  uint32_t first;
  uint32_t last;
};

struct alignas(8) VisibleKeys {
  ISOLINE_DEVICE static VisibleKeys of(const AttentionTask& task, uint32_t row) {
    const uint32_t last = task.last_visible(row);
    return {last, last - task.first_visible(row)};
  }

  uint32_t last;
  uint32_t before_last;
};

// One row's online softmax within a segment. Its weights are relative to a *base*, a score that
// follows the largest only when that is far ahead, so sums are seldom rescaled.
class OnlineSoftmax {
 public:
  // Hides the keys that the row does not see.
  ISOLINE_DEVICE static void mask(Scores& scores, uint32_t half, uint32_t first_key,
                                  VisibleKeys visible) {
    // The distance to a later key wraps around, past any window.
    const uint32_t distance = visible.last - first_key;
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2 * kKeyOctets; ++i) {
      const uint32_t key = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
      if (distance - key > visible.before_last) scores[i / 2][2 * half + i % 2] = kHidden;
    }
  }

  ISOLINE_DEVICE static float largest_in_lane(const Scores& scores, uint32_t half) {
    Floats2 max{scores[0][2 * half], scores[0][2 * half + 1]};
    ISOLINE_UNROLL
    for (uint32_t i = 2; i < 2 * kKeyOctets; ++i) {
      max[i % 2] = fmaxf(max[i % 2], scores[i / 2][2 * half + i % 2]);
    }
    return fmaxf(max[0], max[1]);
  }
  ISOLINE_DEVICE static float largest_in_row(float in_lane) {
    return across_lanes(4, in_lane, [](float a, float b) { return fmaxf(a, b); });
  }

  ISOLINE_DEVICE bool moves_base(float max, float key_scale) const {
    return (max - base_) * key_scale > kMostAboveBase;
  }

  // Before each block. Calls rescale(factor) if the earlier blocks' sums need that.
  template <typename Rescale>
  ISOLINE_DEVICE void meet(float max, float key_scale, Rescale rescale) {
    if (!moves_base(max, key_scale)) return;
    if (base_ != kNoBase) {
      const float factor = exp_of((base_ - max) * key_scale);
      sum_ *= factor;
      rescale(factor);
    }
    base_ = max;
  }

  // Turns the scores into weights, and gives the sum of this lane's, which `add` then takes.
  template <DType kType>
  ISOLINE_DEVICE float weigh(Scores& scores, uint32_t half, float key_scale) const {
    const float slope = key_scale * 0x1.715476p0F;
    const float offset = -base_ * slope;
    Floats2 sums;
    ISOLINE_UNROLL
    for (uint32_t octet = 0; octet < kKeyOctets; ++octet) {
      const float even = power_of_two<kType>(fmaf(scores[octet][2 * half], slope, offset));
      const float odd = power_of_two<kType>(fmaf(scores[octet][2 * half + 1], slope, offset));
      sums = octet == 0 ? Floats2{even, odd} : Floats2{sums[0] + even, sums[1] + odd};
      scores[octet][2 * half] = even;
      scores[octet][2 * half + 1] = odd;
    }
    return sums[0] + sums[1];
  }
  ISOLINE_DEVICE void add(float sum) { sum_ += sum; }

  ISOLINE_DEVICE Softmax of_segment(float key_scale) const {
    return {base_ * key_scale, sum_of_lanes(4, sum_)};
  }

  static constexpr float kHidden = -0x1p100F;

 private:
  static constexpr float kNoBase = -0x1p60F;
  static constexpr float kMostAboveBase = 5;  // Float16 has room for weights up to exp(11).

  // Minimax polynomials, off by a thirtieth of the weights' own rounding or less. Zero below
  // 2^-126.
  template <DType kType>
  ISOLINE_DEVICE static float power_of_two(float x) {
    constexpr float kShifter = 0x1.8p23F + 127;
    const float power = x + kShifter;
    const float r = x - (power - kShifter);
    const float series =
        kType == DType::kBf16
            ? fmaf(fmaf(0.055008933F, r, 0.24221095F), r, 0.6932829F)
            : fmaf(fmaf(fmaf(0.009582854F, r, 0.055906426F), r, 0.24024099F), r, 0.6931242F);
    return fmaf(series, r, 1) * float_of(bits_of(fmaxf(power, 0x1.8p23F)) << 23U);
  }

  float base_ = kNoBase;
  float sum_ = 0;  // This lane's part.
};

}  // namespace isoline::backends::cuda::kernels
