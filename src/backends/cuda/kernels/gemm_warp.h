#pragma once

#include "backends/cuda/kernels/gemm_decode.h"

// Matmuls on the tensor cores. Weights are operand A and tokens operand B, so up to 8 tokens cost
// the same as one, and decoding and prefill use the same instruction.
namespace isoline::backends::cuda::kernels {

// One warp's part of a tile: kStrips strips of weights by kOctets groups of 8 tokens. Element e of
// a lane's sums is channel lane / 4 + e / 2 * 8 and column lane % 4 * 2 + e % 2. A column is a
// token, but four tokens take two columns each, which halves the work of scaling integers' sums.
template <typename Pipeline>
class WarpSums {
 public:
  using Stage = typename Pipeline::Stage;

  ISOLINE_DEVICE WarpSums()
      : first_strip_(uniform_warp_index() % Pipeline::kChannelWarps * kStrips),
        first_token_(uniform_warp_index() / Pipeline::kChannelWarps % Pipeline::kTokenWarps *
                     kOctets * 8) {}

  ISOLINE_DEVICE uint32_t first_token() const { return first_token_; }

  ISOLINE_DEVICE void put_sums() const {
    for_each_sum([&](uint32_t strip, uint32_t octet, uint32_t e) {
      const uint32_t channel = (first_strip_ + strip) * kStripChannels + lane_index() / 4;
      store_shared(Pipeline::Task::sum_at(token_in(octet, lane_index() % 4 * 2 + e % 2),
                                          channel + e / 2 * 8),
                   sums_[strip][octet][e]);
    });
  }

 protected:
  static constexpr uint32_t kStrips =
      Pipeline::kChannels / Pipeline::kChannelWarps / kStripChannels;
  static constexpr uint32_t kTokenColumns = Pipeline::kTokens == 4 ? 2 : 1;
  static constexpr uint32_t kOctets = Pipeline::kTokens * kTokenColumns / Pipeline::kTokenWarps / 8;
  static constexpr uint32_t kTerms = Pipeline::kDeferredTerms;

  template <typename Use>
  ISOLINE_DEVICE static void for_each_sum(Use use) {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kStrips * kOctets * 4; i += kTokenColumns)
      use(i / 4 / kOctets, i / 4 % kOctets, i % 4);
  }

  ISOLINE_DEVICE uint32_t token_in(uint32_t octet, uint32_t column) const {
    return first_token_ + (octet * 8 + column) / kTokenColumns;
  }

  // The B fragments of a *unit*, which is 64 bytes of each token's activations: a register for each
  // piece.
  ISOLINE_DEVICE Words4 load_activations(const Stage& stage, uint32_t unit, uint32_t octet) const {
    return load_matrices(
        stage.piece_at(token_in(octet, lane_index() % 8), 4 * unit + lane_index() / 8));
  }

  // Adds a * b to a sum, as the stage's term of this number. A sliced pipeline defers that.
  ISOLINE_DEVICE void add_term(uint32_t term, float& sum, uint32_t e, float a, float b) {
    if constexpr (kTerms > 0) {
      terms_[term][e] = {a, b};
    } else {
      sum = fmaf(a, b, sum);
    }
  }
  template <typename Use>
  ISOLINE_DEVICE void for_each_term(Use use) {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 4 * kTerms; i += kTokenColumns) use(i % 4, terms_[i / 4][i % 4]);
  }
  ISOLINE_DEVICE void pin_terms() {
    for_each_term([](uint32_t /*e*/, Floats2& term) {
      pin(term[0]);
      pin(term[1]);
    });
  }
  ISOLINE_DEVICE void add_terms() {
    Floats4& sums = sums_[0][0];
    for_each_term([&](uint32_t e, Floats2& term) { sums[e] = fmaf(term[0], term[1], sums[e]); });
  }

  uint32_t first_strip_;
  uint32_t first_token_;
  Floats4 sums_[kStrips][kOctets] = {};
  Floats2 terms_[kTerms > 0 ? kTerms : 1][4] = {};
};

}  // namespace isoline::backends::cuda::kernels
