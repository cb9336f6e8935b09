#pragma once

#include "backends/cuda/kernels/gemm_mma.h"

// Sliced-K, for the fewest tokens. One warp alone cannot unpack a strip as fast as it arrives, so
// several take its stages in turn. They work at once on all but the additions, for which each hands
// the sums on to the next. Every output is so still one chain in ascending k.
namespace isoline::backends::cuda::kernels {

// A warp fetches for itself, into a ring of its own.
template <GemmFamily kFamily, uint32_t kVariant>
class SlicedPipeline {
 public:
  static constexpr GemmTile kTile = tile_of(kFamily, kVariant);
  static constexpr uint32_t kChannels = kTile.channels;
  static constexpr uint32_t kTokens = kTile.tokens;
  static constexpr uint32_t kChannelWarps = kTile.channel_warps;
  static constexpr uint32_t kTokenWarps = 1;
  static constexpr uint32_t kThreads = kChannelWarps * kWarpSize;  // That a block surely has.
  static constexpr uint32_t kRecordsAtOnce = kTile.depth;
  static constexpr uint32_t kDeferredTerms = !takes_integers(kFamily.kind)
                                                 ? 0
                                                 : kTile.depth * record_blocks(kFamily.kind) /
                                                       kFamily.blocks_per_scale *
                                                       (kFamily.zero == Zero::kOffset ? 2 : 1);

  using Task = GemmTask<kChannels>;

  // In the terms of DecodePipeline::Stage. Tokens for which it has no row count as its last.
  struct Stage {
    ISOLINE_DEVICE uint32_t strip_at(uint32_t /*strip*/, uint32_t record) const {
      return at + record * record_bytes;
    }
    ISOLINE_DEVICE uint32_t piece_at(uint32_t token, uint32_t piece) const {
      return strip_at(0, kRecordsAtOnce) + smaller(token, last_token) * kXStride + 16 * piece;
    }
    ISOLINE_DEVICE uint32_t block_scale_at(uint32_t token, uint32_t block) const {
      return piece_at(token, 0) + kXBytes + 8 * block;
    }

    uint32_t at;
    uint32_t record_bytes;
    uint32_t last_token;
  };

  ISOLINE_DEVICE SlicedPipeline(const GemmArgs& args, const Task& task)
      : args_(args),
        task_(task),
        ring_(args.ring),
        warp_(uniform_warp_index()),
        record_bytes_(is_quantized(kFamily.kind) ? args.layout.record_bytes : kCodeBytes),
        steps_(ceil_div(args.layout.records, kRecordsAtOnce)),
        weights_(task.strip(strip()) + 16 * lane_index()) {}

  // Leaves the sums in shared memory.
  template <typename Warp>
  ISOLINE_DEVICE void run() const {
    if (strip() >= task_.strips()) return wait_for_earlier_kernels(/*lets_next_start=*/false);
    const uint32_t slice = warp_ / kChannelWarps;
    // The first weights are on their way while the kernel before this one still runs.
    ISOLINE_NO_UNROLL
    for (uint32_t stage = 0, step = slice; stage < ring_.stages && step < steps_;
         ++stage, step += ring_.slices) {
      fetch_weights(step, stage, ring_.is_paced, stage > 0);
    }
    // Lane i has the row of token i.
    const uint32_t rows = lane_index() < task_.tokens() ? task_.input_row(lane_index()) : 0;
    const std::byte* first_row = row_of(args_.x, shuffle(rows, 0));
    Warp warp(args_.layout);
    wait_for_earlier_kernels(/*lets_next_start=*/false);
    ISOLINE_NO_UNROLL
    for (uint32_t stage = 0, step = slice; stage < ring_.stages; ++stage, step += ring_.slices) {
      if (step < steps_) fetch_activations(step, stage, first_row, rows);
      commit_copies();
    }
    if (warp_ == 0) task_.bring_residual_near();

    const uint32_t carried = kCarriedAt + 16 * (2 * kWarpSize * strip() + lane_index());
    const uint32_t next_slice = slice + 1 == ring_.slices ? 0 : slice + 1;
    const uint32_t in_two_slices = 2 * kWarpSize * task_.strips();
    ISOLINE_NO_UNROLL
    for (uint32_t stage = 0, step = slice; step < steps_; step += ring_.slices) {
      if (step >= ring_.handover_step) let_next_kernel_start();
      wait_for_all_copies_but(ring_.stages - 1);
      warp_barrier();
      warp.prepare(stage_of(stage), step * kRecordsAtOnce);
      warp_barrier();
      if (const uint32_t later = step + ring_.stages * ring_.slices; later < steps_) {
        fetch_weights(later, stage, /*is_paced=*/false, /*follows_another=*/true);
        fetch_activations(later, stage, first_row, rows);
      }
      commit_copies();
      stage = stage + 1 == ring_.stages ? 0 : stage + 1;

      const bool is_shared = ring_.slices > 1;
      if (is_shared && step > 0) {
        wait_for_turn<kMostSlices>(slice, in_two_slices);
        warp.restore(carried);
      }
      warp.accumulate();
      if (is_shared && step + 1 < steps_) {
        warp.save(carried);
        give_turn<kMostSlices>(next_slice, in_two_slices);
      }
      if (step + 1 == steps_) warp.put_sums();
    }
    wait_for_copies<0>();
  }

 private:
  static constexpr DecodeMemory kMemory{kFamily, kTile};
  static constexpr uint32_t kMostSlices = kTile.most_slices;
  static constexpr uint32_t kStripBytes = kMemory.strip_bytes;
  static constexpr uint32_t kXBytes = kMemory.x_bytes;
  static constexpr uint32_t kXScaleBytes = kMemory.x_scale_bytes;
  static constexpr uint32_t kXStride = kMemory.x_stride;
  static constexpr uint32_t kCarriedAt = kTokens * sums_stride(kChannels);
  static constexpr uint32_t kWarpBytes = 16 * kWarpSize;
  static_assert(kCarriedAt + 32 * kThreads <= kSlicedFixedBytes && kXBytes <= kWarpBytes);

  ISOLINE_DEVICE uint32_t strip() const { return warp_ % kChannelWarps; }
  ISOLINE_DEVICE Stage stage_of(uint32_t stage) const {
    return {kSlicedFixedBytes + (warp_ * ring_.stages + stage) * ring_.stage_bytes, record_bytes_,
            ring_.rows - 1};
  }

  // Records beyond the last are zeros, which change no sum.
  ISOLINE_DEVICE void fetch_weights(uint32_t step, uint32_t stage, bool is_paced,
                                    bool follows_another) const {
    const uint32_t own = 16 * lane_index();
    const uint32_t whole = kRecordsAtOnce * record_bytes_;
    const uint32_t end = args_.layout.records * record_bytes_ - step * whole;
    ISOLINE_UNROLL
    for (uint32_t at = 0; at < kStripBytes; at += kWarpBytes) {
      if (at >= kRecordsAtOnce * kCodeBytes && at + own >= whole) break;
      if (is_paced && (at == 0 ? follows_another : at == kCodeBytes && kRecordsAtOnce > 1)) {
        commit_copies();
        wait_for_copies<0>();
      }
      copy_async_once(stage_of(stage).at + own + at, weights_ + step * whole + at,
                      at < kCodeBytes || at + own < end ? 16 : 0);
    }
  }

  ISOLINE_DEVICE void fetch_activations(uint32_t step, uint32_t stage, const std::byte* row,
                                        uint32_t rows) const {
    const uint32_t own = 16 * lane_index();
    const uint32_t offset = step * kXBytes + own;
    const uint32_t bytes = PieceOfX(args_, offset).bytes;
    const uint32_t scales = step * kXScaleBytes + own;
    const bool has_scales = scales < args_.layout.records * (kXScaleBytes / kRecordsAtOnce);
    uint32_t to = stage_of(stage).piece_at(0, lane_index());
    ISOLINE_NO_UNROLL
    for (uint32_t token = 1;; ++token, to += kXStride) {
      if (kXBytes == kWarpBytes || own < kXBytes) copy_async_cached(to, row + offset, bytes);
      if (kXScaleBytes > 0 && own + 16 <= kXScaleBytes) {
        copy_async_cached(to + kXBytes, row + args_.x_bytes + scales, has_scales ? 16 : 0);
      }
      if (token == task_.tokens()) return;
      row = row_of(args_.x, shuffle(rows, token));
    }
  }

  const GemmArgs& args_;
  const Task& task_;
  const DecodeRing& ring_;
  uint32_t warp_;
  uint32_t record_bytes_;
  uint32_t steps_;
  const std::byte* weights_;  // This lane's first.
};

// Integers' dots are exact, so only their scaled terms wait for the warp's turn.
template <typename Warp>
class SlicedIntegerWarp : public Warp {
 public:
  using Warp::Warp;

  ISOLINE_DEVICE void prepare(const typename Warp::Stage& stage, uint32_t /*first_record*/) {
    this->consume(stage);
    this->pin_terms();
  }
  ISOLINE_DEVICE void accumulate() { this->add_terms(); }
  ISOLINE_DEVICE void save(uint32_t at) const { store_shared(at, this->sums_[0][0]); }
  ISOLINE_DEVICE void restore(uint32_t at) { this->sums_[0][0] = load_shared<Floats4>(at); }
};

// Floats are summed by the tensor cores, whose operands wait in registers. FP8's groups are whole
// records here.
template <GemmFamily kFamily, typename Pipeline>
class SlicedFloatWarp : public WarpSums<Pipeline> {
 public:
  ISOLINE_DEVICE explicit SlicedFloatWarp(const MatrixLayout& layout) : layout_(layout) {}

  ISOLINE_DEVICE void prepare(const typename Pipeline::Stage& stage, uint32_t first_record) {
    ISOLINE_UNROLL
    for (uint32_t unit = 0; unit < kRecords * kUnits; ++unit) {
      const uint32_t rows = stage.strip_at(0, unit / kUnits);
      Words4* weights = weights_ + 2 * unit;
      if constexpr (kIsFp8) {
        const Words4 codes = load_a_fragment(rows, unit % kUnits * 2);
        weights[0] = widen_e4m3<kType>(codes[0], codes[1]);
        weights[1] = widen_e4m3<kType>(codes[2], codes[3]);
      } else {
        weights[0] = load_a_fragment(rows, unit % kUnits * 4);
        weights[1] = load_a_fragment(rows, unit % kUnits * 4 + 2);
      }
      x_[unit] = this->load_activations(stage, unit, 0);
    }
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kRecords && kIsFp8; ++i) {
      const uint32_t end = first_record + i + 1;
      const bool has_groups = layout_.blocks_per_group < layout_.blocks;
      ends_group_[i] = end == layout_.records || (has_groups && end < layout_.records &&
                                                  end * kUnits % layout_.blocks_per_group == 0);
      if (!ends_group_[i]) continue;
      scales_[i] =
          load_scales(layout_, layout_.scale_type, stage.strip_at(0, i), 0, lane_index() / 4);
    }
    ISOLINE_UNROLL
    for (Words4& each : weights_) pin(each);
  }

  // The other warps wait for this, so the usual stage has no branch among its multiplications.
  ISOLINE_DEVICE void accumulate() {
    static_assert(kRecords == 2);
    if (kIsFp8 && ends_group_[0]) {
      multiply(0);
      end_group(0);
      multiply(1);
    } else {
      multiply(0);
      multiply(1);
    }
    if (kIsFp8 && ends_group_[1]) end_group(1);
  }

  ISOLINE_DEVICE void save(uint32_t at) const {
    store_shared(at, this->sums_[0][0]);
    if (kIsFp8) store_shared(at + 16 * kWarpSize, group_sums_);
  }
  ISOLINE_DEVICE void restore(uint32_t at) {
    if (kIsFp8) group_sums_ = load_shared<Floats4>(at + 16 * kWarpSize);
    this->sums_[0][0] = load_shared<Floats4>(at);
  }

 private:
  static constexpr bool kIsFp8 = kFamily.kind == WeightKind::kE4m3;
  static constexpr DType kType = operand_type(kFamily);
  static constexpr uint32_t kRecords = Pipeline::kRecordsAtOnce;
  static constexpr uint32_t kUnits = record_blocks(kFamily.kind);  // In a record.

  ISOLINE_DEVICE void multiply(uint32_t record) {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2 * kUnits; ++i) {
      const Words4& x = x_[record * kUnits + i / 2];
      mma<kType>(kIsFp8 ? group_sums_ : this->sums_[0][0], weights_[2 * record * kUnits + i],
                 x[i % 2 * 2], x[i % 2 * 2 + 1]);
    }
  }
  ISOLINE_DEVICE void end_group(uint32_t record) {
    constexpr float kGain = scale_gain(kFamily.kind);
    ISOLINE_UNROLL
    for (uint32_t e = 0; e < 4; ++e) {
      this->sums_[0][0][e] += group_sums_[e] * (scales_[record][e / 2] * kGain);
    }
    group_sums_ = {};
  }

  const MatrixLayout& layout_;
  Words4 weights_[2 * kRecords * kUnits] = {};
  Words4 x_[kRecords * kUnits] = {};
  Floats4 group_sums_ = {};
  Floats2 scales_[kRecords] = {};
  bool ends_group_[kRecords] = {};
};

}  // namespace isoline::backends::cuda::kernels
