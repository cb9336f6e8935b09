#pragma once

#include "backends/cuda/kernels/gemm_task.h"
#include "backends/cuda/kernels/wgmma.h"

namespace isoline::backends::cuda::kernels {

// The frame of Hopper's matmuls. The last warpgroup fills a ring of stages, and the others
// multiply. A block goes from tile to tile, so the ring fills up during each epilogue.
template <GemmFamily kFamily, uint32_t kVariant>
class GemmRing {
 public:
  static constexpr GemmTile kTile = tile_of(kFamily, kVariant);
  static constexpr GemmMemory kMemory{kFamily, kTile};
  static constexpr uint32_t kChannels = kTile.channels;
  static constexpr uint32_t kTokens = kTile.tokens;
  static constexpr uint32_t kDepth = kTile.depth;
  static constexpr uint32_t kConsumers = kTile.threads() - kWarpgroupSize;
  static constexpr uint32_t kStripBytes = kMemory.strip_bytes;
  static constexpr uint32_t kRecordBytes = kMemory.record_bytes;
  static constexpr uint32_t kXAt = kMemory.x_at;

  using Task = GemmTask<kChannels>;

  ISOLINE_DEVICE explicit GemmRing(const GemmArgs& args) : args_(args) {}

  // The consumers call multiply(task) for each tile.
  template <typename Multiply>
  ISOLINE_DEVICE void run(Multiply multiply) {
    if (thread_index() < kStages) {
      init_mbarrier(filled_at(thread_index()), kWeightWarps + kXThreads);
      init_mbarrier(filled_at(thread_index()) + 8, kConsumers / kWarpSize);
    }
    fence_async_proxy();
    barrier();
    if (warpgroup_index() < kConsumers / kWarpgroupSize) {
      if constexpr (kConsumers > kWarpgroupSize) take_registers<216>();
      wait_for_earlier_kernels();
      return for_each_task(multiply);
    }
    if constexpr (kConsumers > kWarpgroupSize) give_up_registers<72>();
    if (warp_index() % 4 < kWeightWarps) {
      // The first weights are on their way while the kernel before this one still runs.
      for_each_task([&](const Task& task) { fetch_weights(task); });
      return wait_for_earlier_kernels();
    }
    wait_for_earlier_kernels();
    for_each_task([&](const Task& task) { fetch_activations(task); });
    commit_copies();
    wait_for_copies<0>();
  }

  // A consumer's warp gets the next stage's offset, and gives the stages back in the same order.
  ISOLINE_DEVICE uint32_t take_stage() {
    wait_for_phase(filled_at(next_.stage), next_.parity);
    fence_async_proxy();
    return next_.advance();
  }
  ISOLINE_DEVICE void return_stage() {
    arrive(filled_at(oldest_.stage) + 8);
    oldest_.advance();
  }

 private:
  static constexpr uint32_t kStages = kMemory.stages;
  static constexpr uint32_t kSlabs = kMemory.slabs;
  static constexpr uint32_t kMbarriersAt = kMemory.tail_at;
  static constexpr uint32_t kWeightWarps = 2;
  static constexpr uint32_t kXThreads = kWarpgroupSize - kWeightWarps * kWarpSize;
  static_assert(kStages >= 3 && kXAt % 1024 == 0 && kRecordBytes % 1024 == 0);
  static_assert(kMemory.bytes <= 227 * 1024);

  struct Cursor {
    ISOLINE_DEVICE uint32_t advance() {
      const uint32_t offset = stage * kDepth * kRecordBytes;
      if (++stage == kStages) *this = {0, parity ^ 1U};
      return offset;
    }

    uint32_t stage = 0;
    uint32_t parity = 0;
  };

  // After it comes the mbarrier that tells when the stage has been emptied.
  ISOLINE_DEVICE static uint32_t filled_at(uint32_t stage) { return kMbarriersAt + 16 * stage; }

  // Tiles that run at the same time form a band, so that they share much of both operands in L2.
  template <typename Run>
  ISOLINE_DEVICE void for_each_task(Run run) const {
    constexpr uint32_t kBand = 16;
    ISOLINE_NO_UNROLL
    for (uint32_t i = block_x(); i < args_.grid_x * args_.grid_y; i += grid_x()) {
      const uint32_t first = i / (kBand * args_.grid_y) * kBand;
      const uint32_t width = smaller(args_.grid_x - first, kBand);
      const uint32_t place = i - first * args_.grid_y;
      for_each_tile<kChannels, kTokens>(args_, first + place % width, place / width,
                                        [&](const auto& locate) { run(locate()); });
    }
  }

  // Calls fill(first record, offset, mbarrier) for each stage of a tile, once it is empty.
  template <typename Fill>
  ISOLINE_DEVICE void fill_stages(Fill fill) {
    ISOLINE_NO_UNROLL
    for (uint32_t record = 0; record < args_.layout.records; record += kDepth) {
      const uint32_t filled = filled_at(next_.stage);
      wait_for_phase(filled + 8, next_.parity ^ 1U);
      fill(record, next_.advance(), filled);
    }
  }

  // A lane makes a bulk copy of one record of one strip.
  ISOLINE_DEVICE void fetch_weights(const Task& task) {
    constexpr uint32_t kOwnStrips = Task::kStrips / kWeightWarps;
    static_assert(kOwnStrips * kDepth <= kWarpSize);
    const uint32_t first_strip = warp_index() % kWeightWarps * kOwnStrips;
    const uint32_t strips =
        smaller(task.strips() - smaller(first_strip, task.strips()), +kOwnStrips);
    const uint32_t strip = first_strip + lane_index() / kDepth;
    const uint32_t own = lane_index() % kDepth;
    const uint32_t bytes = args_.layout.record_bytes;
    const std::byte* weights = task.strip(strip) + own * bytes;
    fill_stages([&](uint32_t record, uint32_t stage, uint32_t filled) {
      const uint32_t records = smaller(args_.layout.records - record, +kDepth);
      arrive_expecting(filled, strips * records * bytes);
      if (strip >= first_strip + strips || own >= records) return;
      const uint32_t to = stage + own * kRecordBytes + strip * kStripBytes;
      args_.splits == 1 ? copy_bulk_once(to, weights + record * bytes, bytes, filled)
                        : copy_bulk(to, weights + record * bytes, bytes, filled);
    });
  }

  // Activations need gathering and swizzling, so threads copy them. Tokens beyond the tile's count
  // as its last, which spares a test for each copy.
  ISOLINE_DEVICE void fetch_activations(const Task& task) {
    constexpr uint32_t kRowsAtOnce = kXThreads / 8;
    const uint32_t first_token = thread_index() % kXThreads / 8;
    const uint32_t piece = thread_index() % 8;
    Words4 rows[kTokens / kRowsAtOnce / 4];
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kTokens / kRowsAtOnce; ++i) {
      rows[i / 4][i % 4] =
          task.input_row(smaller(first_token + i * kRowsAtOnce, task.tokens() - 1));
    }
    fill_stages([&](uint32_t record, uint32_t stage, uint32_t filled) {
      ISOLINE_NO_UNROLL
      for (uint32_t slab = 0; slab < kDepth * kSlabs; ++slab) {
        if (record + slab / kSlabs >= args_.layout.records) break;
        const uint32_t to = stage + slab / kSlabs * kRecordBytes + kXAt +
                            slab % kSlabs * kTokens * kRowBytes + swizzled(first_token, piece);
        const PieceOfX x(args_, (record * kSlabs + slab) * kRowBytes + 16 * piece);
        const auto fetch_all = [&](uint32_t bytes) {
          pin(rows);  // Their addresses would take twice the registers.
          ISOLINE_UNROLL
          for (uint32_t i = 0; i < kTokens / kRowsAtOnce; ++i) {
            copy_async(to + i * kRowsAtOnce * kRowBytes, row_of(x.rows, rows[i / 4][i % 4]), bytes);
          }
        };
        x.bytes == 16 ? fetch_all(16) : fetch_all(x.bytes);  // A constant size is cheaper.
      }
      arrive_after_copies(filled);
    });
    for (uint32_t token = thread_index() % kXThreads; token < task.tokens(); token += kXThreads) {
      task.prefetch_residual(token);
    }
  }

  const GemmArgs& args_;
  Cursor next_;
  Cursor oldest_;  // That a consumer still holds.
};

}  // namespace isoline::backends::cuda::kernels
