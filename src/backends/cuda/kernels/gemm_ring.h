#pragma once

#include "backends/cuda/kernels/gemm_task.h"
#include "backends/cuda/kernels/stage_ring.h"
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

  ISOLINE_DEVICE explicit GemmRing(const RingArgs& args)
      : ring_(args), args_(args.gemm), origin_(shared_origin()), stages_(origin_ + kMbarriersAt) {}

  // The consumers call multiply(task) for each tile.
  template <typename Multiply>
  ISOLINE_DEVICE void run(Multiply multiply) {
    // A stage is empty only once it is so in both blocks of a pair.
    stages_.init(kWeightWarps + (is_grouped() ? kXThreads : 1), kConsumers / kWarpSize * blocks());
    is_paired() ? pair_barrier() : barrier();
    if (warpgroup_index() < kConsumers / kWarpgroupSize) {
      if constexpr (kConsumers > kWarpgroupSize) take_registers<208>();
      wait_for_earlier_kernels();
      for_each_task(multiply);
      return end();
    }
    if constexpr (kConsumers > kWarpgroupSize) give_up_registers<88>();
    if (uniform_warp_index() % 4 < kWeightWarps) {
      // The first weights are on their way while the kernel before this one still runs.
      for_each_task([&](const Task& task) { fetch_weights(task); });
      wait_for_earlier_kernels();
      return end();
    }
    wait_for_earlier_kernels();
    for_each_task([&](const Task& task) {
      is_grouped() ? gather_activations(task) : fetch_activations(task);
    });
    commit_copies();
    wait_for_copies<0>();
    end();
  }

  // A consumer's warp gets the next stage's offset, and gives the stages back in the same order.
  ISOLINE_DEVICE uint32_t take_stage() {
    const uint32_t stage = stages_.take();
    if (is_grouped()) fence_async_proxy();
    return offset_of(stage);
  }
  ISOLINE_DEVICE void return_stage() {
    const uint32_t emptied = stages_.give_back();
    is_paired() ? arrive_in_pair(emptied) : arrive(emptied);
  }

  ISOLINE_DEVICE uint32_t origin() const { return origin_; }
  ISOLINE_DEVICE static uint32_t block_scale_at(uint32_t token, uint32_t super_block) {
    return kXScalesAt + 16 * (super_block * kTokens + token);
  }

 private:
  static constexpr uint32_t kStages = kMemory.stages;
  static constexpr uint32_t kSlabs = kMemory.slabs;
  static constexpr uint32_t kXScalesAt = kMemory.x_scales_at;
  static constexpr uint32_t kSuperBlocks = kMemory.x_scales_stride / 16;  // That end in a record.
  static constexpr uint32_t kMbarriersAt = kMemory.tail_at;
  static constexpr uint32_t kWeightWarps = 2;
  static constexpr uint32_t kXThreads = kWarpgroupSize - kWeightWarps * kWarpSize;
  static_assert(kXAt % 1024 == 0 && kRecordBytes % 1024 == 0);
  static_assert(kMemory.bytes <= 227 * 1024);

  ISOLINE_DEVICE bool is_grouped() const { return args_.sorted.spans != nullptr; }
  ISOLINE_DEVICE bool is_paired() const { return ring_.sharing != Sharing::kNothing; }
  ISOLINE_DEVICE uint32_t blocks() const { return is_paired() ? 2 : 1; }

  ISOLINE_DEVICE uint32_t offset_of(uint32_t stage) const {
    return origin_ + stage * kDepth * kRecordBytes;
  }

  // A block must outlast the other's arrivals at its mbarriers.
  ISOLINE_DEVICE void end() const {
    if (is_paired()) pair_barrier();
  }

  // Tiles that run at the same time form a band, so that they share much of both operands in L2.
  template <typename Run>
  ISOLINE_DEVICE void for_each_task(Run run) const {
    const uint32_t band = ring_.sharing == Sharing::kWeights ? 8 : 16;
    const uint32_t shift = is_paired() ? 1 : 0;
    ISOLINE_NO_UNROLL
    for (uint32_t i = block_x() >> shift; i < ring_.grid_x * ring_.grid_y; i += grid_x() >> shift) {
      const uint32_t first = i / (band * ring_.grid_y) * band;
      const uint32_t width = smaller(ring_.grid_x - first, band);
      const uint32_t place = i - first * ring_.grid_y;
      uint32_t x = first + place % width;
      uint32_t y = place / width;
      if (ring_.sharing == Sharing::kWeights) x = 2 * x + block_x() % 2;
      if (ring_.sharing == Sharing::kActivations) y = 2 * y + block_x() % 2;
      for_each_tile<kChannels, kTokens>(
          args_, x, y, [&](const auto& locate) { run(locate()); }, is_paired());
    }
  }

  // Calls fill(first record, offset, mbarrier) for each stage of a tile, once it is empty.
  template <typename Fill>
  ISOLINE_DEVICE void fill_stages(Fill fill) {
    ISOLINE_NO_UNROLL
    for (uint32_t record = 0; record < args_.layout.records; record += kDepth) {
      stages_.fill(
          [&](uint32_t stage, uint32_t filled) { fill(record, offset_of(stage), filled); });
    }
  }

  // A stage is always whole: the last record is repeated, and meets activations that are zeros.
  ISOLINE_DEVICE void fetch_weights(const Task& task) {
    constexpr uint32_t kOwnStrips = Task::kStrips / kWeightWarps;
    const uint32_t first = uniform_warp_index() % kWeightWarps * kOwnStrips;
    const uint32_t strips = smaller(task.strips() - smaller(first, task.strips()), +kOwnStrips);
    const uint32_t bytes = args_.layout.record_bytes;
    const auto fetch_with = [&](const auto& copy) {
      fill_stages([&](uint32_t record, uint32_t stage, uint32_t filled) {
        arrive_expecting(filled, strips * kDepth * bytes);
        if (!is_elected()) return;
        ISOLINE_UNROLL
        for (uint32_t i = 0; i < kOwnStrips * kDepth; ++i) {
          if (i / kDepth >= strips) break;
          const uint32_t own = smaller(record + i % kDepth, args_.layout.records - 1);
          copy(stage + i % kDepth * kRecordBytes + (first + i / kDepth) * kStripBytes,
               task.strip(first + i / kDepth) + own * bytes, filled, i % 2);
        }
      });
    };
    if (ring_.sharing == Sharing::kWeights) {
      return fetch_with([&](uint32_t to, const std::byte* from, uint32_t filled, uint32_t owner) {
        copy_bulk_to_pair(to, from, bytes, filled, owner);
      });
    }
    fetch_with([&](uint32_t to, const std::byte* from, uint32_t filled, uint32_t /*owner*/) {
      copy_bulk(to, from, bytes, filled, /*is_read_once=*/args_.splits == 1);
    });
  }

  // In a row of x.
  ISOLINE_DEVICE uint32_t block_scale_of(uint32_t record, uint32_t super_block) const {
    const uint32_t block = record * record_blocks(kFamily.kind);
    return args_.x_bytes + 8 * (block + super_block * kFamily.blocks_per_scale);
  }

  ISOLINE_DEVICE void fetch_activations(const Task& task) {
    if (uniform_warp_index() % 4 != kWeightWarps) return;
    const uint32_t row = task.input_row(0);
    const uint32_t rows = ring_.box_rows;
    // The residual comes into L2 a few rows at a time, so that no burst of it holds up the
    // epilogue.
    const uint32_t residual_rows =
        args_.residual.data != nullptr ? ceil_div(kTokens, args_.layout.records) : 0;
    fill_stages([&](uint32_t record, uint32_t stage, uint32_t filled) {
      arrive_expecting(filled, kDepth * rows * (kSlabs * kRowBytes + 16 * kSuperBlocks));
      if (!is_elected()) return;
      const auto for_each_slab = [&](const auto& copy) {
        ISOLINE_UNROLL
        for (uint32_t slab = 0; slab < kDepth * kSlabs; ++slab) {
          copy(stage + slab_at(slab), (record * kSlabs + slab) * kRowBytes);
        }
      };
      if (ring_.sharing != Sharing::kActivations) {
        for_each_slab([&](uint32_t to, uint32_t at) { copy_box(to, ring_.x, at, row, filled); });
      } else {
        for_each_slab([&](uint32_t to, uint32_t at) {
          copy_halves_to_pair(to, ring_.x, at, row, rows / 2, filled);
        });
      }
      ISOLINE_UNROLL
      for (uint32_t i = 0; i != kSuperBlocks; ++i) {
        copy_box(stage + block_scale_at(0, i), ring_.block_scales, block_scale_of(record, i), row,
                 filled);
      }
      const uint32_t end = smaller((record + kDepth) * residual_rows, task.tokens());
      ISOLINE_NO_UNROLL
      for (uint32_t token = record * residual_rows; token < end; ++token)
        task.prefetch_residual(token);
    });
  }

  ISOLINE_DEVICE static uint32_t slab_at(uint32_t slab) {
    return slab / kSlabs * kRecordBytes + kXAt + slab % kSlabs * kTokens * kRowBytes;
  }

  // An expert's rows lie anywhere, so threads copy them.
  ISOLINE_DEVICE void gather_activations(const Task& task) {
    constexpr uint32_t kRowsAtOnce = kXThreads / 8;
    const uint32_t first_token = thread_index() % kXThreads / 8;
    const uint32_t piece = thread_index() % 8;
    const auto row_or_none = [&](uint32_t token) {
      return token < task.tokens() ? task.input_row(token) : kNoIndex;
    };
    uint32_t rows[kTokens / kRowsAtOnce];
    uint32_t own_rows[kTokens / kXThreads];
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kTokens / kRowsAtOnce; ++i) {
      rows[i] = row_or_none(first_token + i * kRowsAtOnce);
    }
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kTokens / kXThreads; ++i) {
      own_rows[i] = row_or_none(thread_index() % kXThreads + i * kXThreads);
    }
    fill_stages([&](uint32_t record, uint32_t stage, uint32_t filled) {
      ISOLINE_NO_UNROLL
      for (uint32_t slab = 0; slab < kDepth * kSlabs; ++slab) {
        const uint32_t to = stage + slab_at(slab) + swizzled(first_token, piece);
        const PieceOfX x(args_, (record * kSlabs + slab) * kRowBytes + 16 * piece);
        pin(rows);  // Their addresses would take twice the registers.
        ISOLINE_UNROLL
        for (uint32_t i = 0; i < kTokens / kRowsAtOnce; ++i) {
          if (rows[i] == kNoIndex) continue;
          copy_async(to + i * kRowsAtOnce * kRowBytes, row_of(x.rows, rows[i]),
                     takes_integers(kFamily.kind) ? 16 : x.bytes);
        }
      }
      ISOLINE_UNROLL
      for (uint32_t i = 0; i != kSuperBlocks * kTokens / kXThreads; ++i) {
        const uint32_t own = i % (kTokens / kXThreads);
        const uint32_t super_block = i / (kTokens / kXThreads);
        if (own_rows[own] == kNoIndex) continue;
        copy_async(
            stage + block_scale_at(thread_index() % kXThreads + own * kXThreads, super_block),
            row_of(args_.x, own_rows[own]) + block_scale_of(record, super_block), 16);
      }
      arrive_after_copies(filled);
    });
  }

  const RingArgs& ring_;
  const GemmArgs& args_;
  uint32_t origin_;
  StageRing<kStages> stages_;
};

}  // namespace isoline::backends::cuda::kernels
