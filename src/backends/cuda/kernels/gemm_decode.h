#pragma once

#include "backends/cuda/kernels/gemm_pipeline.h"

namespace isoline::backends::cuda::kernels {

// The pipeline of the tiles for few tokens, which only stream weights. An SM may have just two
// warps that multiply, so others do the copying, and a stage is consumed without a branch.
template <GemmFamily kFamily, uint32_t kVariant>
class DecodePipeline {
 public:
  static constexpr GemmTile kTile = tile_of(kFamily, kVariant);
  static constexpr uint32_t kChannels = kTile.channels;
  static constexpr uint32_t kTokens = kTile.tokens;
  static constexpr uint32_t kChannelWarps = kTile.channel_warps;
  static constexpr uint32_t kTokenWarps = kTile.token_warps;
  static constexpr uint32_t kThreads = kTile.threads();
  static constexpr uint32_t kRecordsAtOnce = kTile.depth;

  using Task = GemmTask<kChannels>;

  // Offsets in shared memory. Units and blocks are counted over all of the stage's records.
  struct Stage {
    ISOLINE_DEVICE uint32_t strip_at(uint32_t strip, uint32_t record) const {
      return at + strip * kStripBytes + record * record_bytes;
    }
    ISOLINE_DEVICE uint32_t piece_at(uint32_t token, uint32_t piece) const {
      return at + kXAt + token * kXStride + 16 * piece;
    }
    ISOLINE_DEVICE uint32_t block_scale_at(uint32_t token, uint32_t block) const {
      return piece_at(token, 0) + kXBytes + 8 * block;
    }

    uint32_t at;
    uint32_t record_bytes;
  };

  ISOLINE_DEVICE DecodePipeline(const GemmArgs& args, const Task& task)
      : args_(args),
        task_(task),
        record_bytes_(is_quantized(kKind) ? args.layout.record_bytes : kCodeBytes),
        steps_(ceil_div(args.layout.records, kRecordsAtOnce)) {}

  // Leaves the sums in shared memory.
  template <typename Warp>
  ISOLINE_DEVICE void run() const {
    if (uniform_warp_index() >= kMultiplyingWarps) return copy();
    Warp warp(args_.layout);
    wait_for_earlier_kernels();
    if (warp.first_token() >= task_.tokens()) {
      return go_through_stages([](uint32_t /*step*/, uint32_t /*stage*/) { pass_barrier(); });
    }
    go_through_stages([&](uint32_t /*step*/, uint32_t stage) {
      pass_barrier();
      warp.consume(Stage{stage * kStageBytes, record_bytes_});
    });
    warp.put_sums();
  }

 private:
  static constexpr WeightKind kKind = kFamily.kind;
  static constexpr DecodeMemory kMemory{kFamily, kTile};
  static constexpr uint32_t kMultiplyingWarps = kChannelWarps * kTokenWarps;
  static constexpr uint32_t kCopyingWarps = kTile.copying_warps;
  static constexpr uint32_t kOwnStrips = Task::kStrips / kCopyingWarps;
  static constexpr uint32_t kStages = kMemory.stages;
  static constexpr uint32_t kStageBytes = kMemory.stage_bytes;
  static constexpr uint32_t kStripBytes = kMemory.strip_bytes;
  static constexpr uint32_t kXAt = kMemory.x_at;
  static constexpr uint32_t kXBytes = kMemory.x_bytes;
  static constexpr uint32_t kXScaleBytes = kMemory.x_scale_bytes;
  static constexpr uint32_t kXStride = kMemory.x_stride;
  static constexpr uint32_t kWarpBytes = 16 * kWarpSize;
  static_assert(kStages >= 3 && kMemory.bytes <= 99 * 1024, "the least that any of the GPUs has");
  static_assert(kTokens <= kWarpSize * kCopyingWarps && kXScaleBytes <= kWarpBytes);

  // After it, all have the stage's copies and are done with the stage before.
  ISOLINE_DEVICE static void pass_barrier() { barrier_among(kThreads); }
  ISOLINE_DEVICE static uint32_t copier() { return uniform_warp_index() - kMultiplyingWarps; }

  template <typename Use>
  ISOLINE_DEVICE void go_through_stages(Use use) const {
    ISOLINE_NO_UNROLL
    for (uint32_t step = 0, stage = 0; step < steps_; ++step) {
      use(step, stage);
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    pass_barrier();
  }

  ISOLINE_DEVICE void copy() const {
    // The first weights are on their way while the kernel before this one still runs.
    ISOLINE_NO_UNROLL
    for (uint32_t step = 0; step + 1 < kStages; ++step) fetch_weights(step, step);
    const uint32_t own_token = lane_index() * kCopyingWarps + copier();
    const uint32_t rows = own_token < task_.tokens() ? task_.input_row(own_token) : 0;
    wait_for_earlier_kernels();
    ISOLINE_NO_UNROLL
    for (uint32_t step = 0; step + 1 < kStages; ++step) fetch_activations(step, step, rows);
    go_through_stages([&](uint32_t step, uint32_t stage) {
      wait_for_copies<kStages - 2>();
      pass_barrier();
      const uint32_t freed = stage == 0 ? kStages - 1 : stage - 1;
      fetch_weights(step + kStages - 1, freed);
      fetch_activations(step + kStages - 1, freed, rows);
    });
  }

  template <typename Use>
  ISOLINE_DEVICE void for_each_own_strip(Use use) const {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kOwnStrips; ++i) {
      const uint32_t strip = copier() * kOwnStrips + i;
      if (strip < task_.strips()) use(strip, task_.strip(strip));
    }
  }

  // Records beyond the last are zeros, which change no sum.
  ISOLINE_DEVICE void fetch_weights(uint32_t step, uint32_t stage) const {
    if (step >= steps_) return;
    const uint32_t whole = kRecordsAtOnce * record_bytes_;
    const uint32_t bytes = smaller(args_.layout.records * record_bytes_ - step * whole, whole);
    const uint32_t own = 16 * lane_index();
    for_each_own_strip([&](uint32_t strip, const std::byte* first) {
      const std::byte* from = first + (step * whole + own);
      const uint32_t to = stage * kStageBytes + strip * kStripBytes + own;
      if (bytes == whole) {
        ISOLINE_UNROLL
        for (uint32_t at = 0; at < kStripBytes; at += kWarpBytes) {
          if (at < kRecordsAtOnce * kCodeBytes || at + own < whole) {
            copy_async(to + at, from + at, 16);
          }
        }
        return;
      }
      ISOLINE_NO_UNROLL
      for (uint32_t at = 0; at + own < whole; at += kWarpBytes) {
        copy_async(to + at, from + at, at + own < bytes ? 16 : 0);
      }
    });
  }

  // A warp takes every kCopyingWarps-th token, and has their rows of x in its lanes.
  ISOLINE_DEVICE void fetch_activations(uint32_t step, uint32_t stage, uint32_t rows) const {
    if (step >= steps_) return commit_copies();
    constexpr uint32_t kTurns = (kXBytes + kWarpBytes - 1) / kWarpBytes;
    const uint32_t own = 16 * lane_index();
    PieceOfX pieces[kTurns];
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kTurns; ++i) {
      pieces[i] = {args_, step * kXBytes + i * kWarpBytes + own};
    }
    const uint32_t scales_at = step * kXScaleBytes + own;
    const bool has_scales = scales_at < args_.layout.records * (kXScaleBytes / kRecordsAtOnce);
    const Stage to{stage * kStageBytes + own, 0};
    ISOLINE_UNROLL_BY_4
    for (uint32_t i = 0; i * kCopyingWarps + copier() < task_.tokens(); ++i) {
      const uint32_t row = shuffle(rows, i);
      const uint32_t token = i * kCopyingWarps + copier();
      ISOLINE_UNROLL
      for (uint32_t turn = 0; turn < kTurns; ++turn) {
        if (kXBytes % kWarpBytes != 0 && turn * kWarpBytes + own >= kXBytes) break;
        pieces[turn].fetch(row, to.piece_at(token, turn * kWarpSize));
      }
      if (takes_integers(kKind) && own < kXScaleBytes) {
        copy_async(to.block_scale_at(token, 0), row_of(args_.x, row) + args_.x_bytes + scales_at,
                   has_scales ? 16 : 0);
      }
    }
    commit_copies();
  }

  const GemmArgs& args_;
  const Task& task_;
  uint32_t record_bytes_;
  uint32_t steps_;
};

}  // namespace isoline::backends::cuda::kernels
