#pragma once

#include "backends/cuda/kernels/gemm_pipeline.h"

namespace isoline::backends::cuda::kernels {

template <uint32_t kLeast = 0>
ISOLINE_DEVICE void wait_for_all_copies_but(uint32_t pending) {
  if constexpr (kLeast + 1 < kMostDecodeStages) {
    if (pending > kLeast) return wait_for_all_copies_but<kLeast + 1>(pending);
  }
  wait_for_copies<kLeast>();
}

// The pipeline of the tiles for up to 32 tokens, which still only stream weights. An SM has few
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
  static constexpr uint32_t kDeferredTerms = 0;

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
        warp_(uniform_warp_index()),
        record_bytes_(is_quantized(kKind) ? args.layout.record_bytes : kCodeBytes),
        steps_(ceil_div(args.layout.records, kRecordsAtOnce)) {}

  // Leaves the sums in shared memory.
  template <typename Warp>
  ISOLINE_DEVICE void run() const {
    if (warp_ >= kMultiplyingWarps) return copy();
    Warp warp(args_.layout);
    wait_for_earlier_kernels(/*lets_next_start=*/false);
    if (warp.first_token() >= task_.tokens()) {
      return go_through_stages([](uint32_t /*step*/, uint32_t /*stage*/) { pass_barrier(); });
    }
    go_through_stages([&](uint32_t /*step*/, uint32_t stage) {
      pass_barrier();
      warp.consume(Stage{stage * args_.ring.stage_bytes, record_bytes_});
    });
    warp.put_sums();
  }

 private:
  static constexpr WeightKind kKind = kFamily.kind;
  static constexpr DecodeMemory kMemory{kFamily, kTile};
  static constexpr uint32_t kMultiplyingWarps = kChannelWarps * kTokenWarps;
  static constexpr uint32_t kCopyingWarps = kTile.copying_warps;
  static constexpr uint32_t kOwnTokens = kTokens / kCopyingWarps;
  static constexpr uint32_t kStripBytes = kMemory.strip_bytes;
  static constexpr uint32_t kXAt = Task::kStrips * kStripBytes;
  static constexpr uint32_t kXBytes = kMemory.x_bytes;
  static constexpr uint32_t kXScaleBytes = kMemory.x_scale_bytes;
  static constexpr uint32_t kXStride = kMemory.x_stride;
  static constexpr uint32_t kWarpBytes = 16 * kWarpSize;
  static constexpr uint32_t kStripTurnBytes = kCopyingWarps / Task::kStrips * kWarpBytes;
  static_assert(kCopyingWarps % Task::kStrips == 0 && kXScaleBytes <= kWarpBytes);

  // After it, all have the stage's copies and are done with the stage before.
  ISOLINE_DEVICE static void pass_barrier() { barrier_among(kThreads); }
  ISOLINE_DEVICE uint32_t copier() const { return warp_ - kMultiplyingWarps; }

  template <typename Use>
  ISOLINE_DEVICE void go_through_stages(Use use) const {
    ISOLINE_NO_UNROLL
    for (uint32_t step = 0, stage = 0; step < steps_; ++step) {
      if (step == args_.ring.handover_step) let_next_kernel_start();
      use(step, stage);
      stage = stage + 1 == args_.ring.stages ? 0 : stage + 1;
    }
    pass_barrier();
  }

  // A lone warp pays some 25 cycles for a branch, so a stage's copies have none between them.
  ISOLINE_DEVICE void copy() const {
    const uint32_t strip = copier() % Task::kStrips;
    const uint32_t own = copier() / Task::kStrips * kWarpBytes + 16 * lane_index();
    const uint32_t whole = kRecordsAtOnce * record_bytes_;
    const uint32_t bytes = strip < task_.strips() ? args_.layout.records * record_bytes_ : 0;
    const std::byte* weights = task_.strip(strip);
    // Records beyond the last are zeros, which change no sum.
    const auto fetch_weights = [&](uint32_t step, uint32_t stage) {
      const uint32_t end = smaller(bytes - smaller(step * whole, bytes), whole);
      ISOLINE_UNROLL
      for (uint32_t at = 0; at < kStripBytes; at += kStripTurnBytes) {
        if (at + kStripTurnBytes > kStripBytes && at + own >= kStripBytes) break;
        copy_async_once(stage * args_.ring.stage_bytes + strip * kStripBytes + own + at,
                        weights + (step * whole + own) + at, at + own < end ? 16 : 0);
      }
    };

    // The first weights are on their way while the kernel before this one still runs.
    const uint32_t ahead = smaller(args_.ring.stages - 1, steps_);
    ISOLINE_NO_UNROLL
    for (uint32_t step = 0; step < ahead; ++step) {
      if (args_.ring.is_paced) {
        commit_copies();
        wait_for_copies<0>();
      }
      fetch_weights(step, step);
    }
    const std::byte* rows[kOwnTokens];
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kOwnTokens; ++i) {
      rows[i] = args_.x.data;
      if (token_of(i) < task_.tokens()) rows[i] = row_of(args_.x, task_.input_row(token_of(i)));
    }
    wait_for_earlier_kernels(/*lets_next_start=*/false);
    ISOLINE_NO_UNROLL
    for (uint32_t step = 0; step + 1 < args_.ring.stages; ++step) {
      if (step < steps_) fetch_activations(step, step, rows);
      commit_copies();
    }
    go_through_stages([&](uint32_t step, uint32_t stage) {
      wait_for_all_copies_but(args_.ring.stages - 2);
      pass_barrier();
      if (const uint32_t next = step + args_.ring.stages - 1; next < steps_) {
        const uint32_t freed = stage == 0 ? args_.ring.stages - 1 : stage - 1;
        fetch_weights(next, freed);
        fetch_activations(next, freed, rows);
      }
      commit_copies();
    });
  }

  ISOLINE_DEVICE uint32_t token_of(uint32_t i) const { return i * kCopyingWarps + copier(); }

  // For half of the tile's tokens, and then for the others if there are any.
  template <uint32_t kFirst = 0>
  ISOLINE_DEVICE void fetch_activations(uint32_t step, uint32_t stage,
                                        const std::byte* const (&rows)[kOwnTokens]) const {
    const uint32_t own = 16 * lane_index();
    const Stage to{stage * args_.ring.stage_bytes + own, 0};
    const auto fetch = [&](uint32_t place, uint32_t offset, uint32_t bytes) {
      ISOLINE_UNROLL
      for (uint32_t i = kFirst; i < kFirst + kOwnTokens / 2; ++i) {
        if (token_of(i) < task_.tokens()) {
          copy_async_cached(to.piece_at(token_of(i), 0) + place, rows[i] + offset, bytes);
        }
      }
    };
    ISOLINE_UNROLL
    for (uint32_t at = 0; at < kXBytes; at += kWarpBytes) {
      if (kXBytes % kWarpBytes != 0 && at + own >= kXBytes) break;
      const uint32_t offset = step * kXBytes + at + own;
      fetch(at, offset,
            takes_integers(kKind) ? (offset < args_.x_bytes ? 16 : 0)
                                  : PieceOfX(args_, offset).bytes);
    }
    if (takes_integers(kKind) && own < kXScaleBytes) {
      const uint32_t offset = step * kXScaleBytes + own;
      const bool exists = offset < args_.layout.records * (kXScaleBytes / kRecordsAtOnce);
      fetch(kXBytes, args_.x_bytes + offset, exists ? 16 : 0);
    }
    if constexpr (kFirst == 0) {
      if (task_.tokens() > kTokens / 2) fetch_activations<kOwnTokens / 2>(step, stage, rows);
    }
  }

  const GemmArgs& args_;
  const Task& task_;
  uint32_t warp_;
  uint32_t record_bytes_;
  uint32_t steps_;
};

}  // namespace isoline::backends::cuda::kernels
