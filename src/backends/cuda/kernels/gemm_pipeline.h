#pragma once

#include "backends/cuda/kernels/gemm_epilogue.h"

// The copies that feed a matmul's shared memory, and the ways to read it.
namespace isoline::backends::cuda::kernels {

// From swizzled rows at `rows`, the A fragment of 16 rows and the 32 bytes from `piece` on.
ISOLINE_DEVICE Words4 load_a_fragment(uint32_t rows, uint32_t piece) {
  return load_matrices(rows + swizzled(lane_index() % 16, piece + lane_index() / 16));
}

// The B fragments of 8 rows and the 64 bytes from `piece` on: a register for each piece.
ISOLINE_DEVICE Words4 load_b_fragments(uint32_t rows, uint32_t piece) {
  return load_matrices(rows + swizzled(lane_index() % 8, piece + lane_index() / 8));
}

// The scales of channels `row` and `row` + 8, from a record in shared memory.
// `type` is the layout's, which a caller may know as a constant.
ISOLINE_DEVICE Floats2 load_scales(const MatrixLayout& layout, DType type, uint32_t record,
                                   uint32_t block, uint32_t row) {
  const uint32_t index = scale_index(block >> layout.scale_shift, row);
  if (type == DType::kF32) return load_shared<Floats2>(record + kCodeBytes + 4 * index);
  if (size_of(type) == 1) {
    const uint32_t pair = load_shared<uint16_t>(record + kCodeBytes + index);
    if (type == DType::kE8m0) return {widen_e8m0(pair), widen_e8m0(pair >> 8U)};
    return {widen(DType::kE4m3, pair), widen(DType::kE4m3, pair >> 8U)};
  }
  const auto pair = load_shared<uint32_t>(record + kCodeBytes + 2 * index);
  if (type == DType::kBf16) return {widen_bf16(pair), widen_bf16(pair >> 16U)};
  return {widen(DType::kF16, pair), widen(DType::kF16, pair >> 16U)};
}

// Tells when the next blocks are the last of their group, where FP8's sums are scaled.
class GroupCounter {
 public:
  ISOLINE_DEVICE bool ends_group(const MatrixLayout& layout, uint32_t count = 1) {
    const bool ends_row = layout.blocks - 1 - blocks_ < count;
    blocks_ += count;
    in_group_ += count;
    if (in_group_ < layout.blocks_per_group && !ends_row) return false;
    in_group_ = 0;
    return true;
  }

 private:
  uint32_t blocks_ = 0;
  uint32_t in_group_ = 0;
};

// Takes one tile through a pipeline of copy_asyncs, with a barrier for each stage.
template <GemmFamily kFamily, uint32_t kVariant>
class GemmPipeline {
 public:
  static constexpr uint32_t kChannels = tile_of(kFamily, kVariant).channels;
  static constexpr uint32_t kTokens = tile_of(kFamily, kVariant).tokens;
  static constexpr uint32_t kChannelWarps = tile_of(kFamily, kVariant).channel_warps;
  static constexpr uint32_t kTokenWarps = tile_of(kFamily, kVariant).token_warps;
  static constexpr uint32_t kThreads = tile_of(kFamily, kVariant).threads();
  static constexpr uint32_t kRecordsAtOnce = 1;
  static constexpr uint32_t kDeferredTerms = 0;
  static constexpr WeightKind kKind = kFamily.kind;

  using Task = GemmTask<kChannels>;

  ISOLINE_DEVICE GemmPipeline(const GemmArgs& args, const Task& task) : args_(args), task_(task) {
    for (uint32_t token = thread_index(); token < task.tokens(); token += kThreads) {
      store_shared(kRowsAt + 4 * token, task.input_row(token));
    }
  }

  // Offsets within the shared memory of one record.
  ISOLINE_DEVICE static uint32_t strip_at(uint32_t strip) { return strip * kStripBytes; }
  ISOLINE_DEVICE static uint32_t slab_at(uint32_t slab) {
    return kXAt + slab * kTokens * kRowBytes;
  }
  ISOLINE_DEVICE static uint32_t block_scale_at(uint32_t token, uint32_t block) {
    return kXScalesAt + token * kXScalesStride + 8 * block;
  }

  // One record, in the terms of DecodePipeline::Stage.
  struct Stage {
    ISOLINE_DEVICE uint32_t strip_at(uint32_t strip, uint32_t /*record*/) const {
      return at + GemmPipeline::strip_at(strip);
    }
    ISOLINE_DEVICE uint32_t piece_at(uint32_t token, uint32_t piece) const {
      return at + slab_at(piece / 8) + swizzled(token, piece % 8);
    }
    ISOLINE_DEVICE uint32_t block_scale_at(uint32_t token, uint32_t block) const {
      return at + GemmPipeline::block_scale_at(token, block);
    }

    uint32_t at;
  };

  // Leaves the sums in shared memory. A Warp consumes each record in turn.
  template <typename Warp>
  ISOLINE_DEVICE void run() const {
    Warp warp(args_.layout);
    go_through_stages([&](uint32_t record) { warp.consume(Stage{record}); });
    warp.put_sums();
  }

  ISOLINE_DEVICE static void put_sum(uint32_t token, uint32_t channel, float sum) {
    store_shared(Task::sum_at(token, channel), sum);
  }

 private:
  static constexpr GemmMemory kMemory{kFamily, tile_of(kFamily, kVariant)};
  static constexpr uint32_t kDepth = tile_of(kFamily, kVariant).depth;
  static constexpr uint32_t kStrips = kChannels / kStripChannels;
  static constexpr uint32_t kStages = kMemory.stages;
  static constexpr uint32_t kSlabs = kMemory.slabs;
  static constexpr uint32_t kStripBytes = kMemory.strip_bytes;
  static constexpr uint32_t kRecordBytes = kMemory.record_bytes;
  static constexpr uint32_t kXAt = kMemory.x_at;
  static constexpr uint32_t kXScalesAt = kMemory.x_scales_at;
  static constexpr uint32_t kXScalesStride = kMemory.x_scales_stride;
  static constexpr uint32_t kRowsAt = kMemory.tail_at;
  static_assert(kStages >= 2 && kMemory.bytes <= 99 * 1024, "the least that any of the GPUs has");

  ISOLINE_DEVICE static uint32_t input_row(uint32_t token) {
    return load_shared<uint32_t>(kRowsAt + 4 * token);
  }

  template <typename Consume>
  ISOLINE_DEVICE void go_through_stages(Consume consume) const {
    const uint32_t records = args_.layout.records;
    // The first weights are on their way while the kernel before this one still runs.
    ISOLINE_NO_UNROLL
    for (uint32_t record = 0; record < smaller((kStages - 1) * kDepth, records); ++record) {
      fetch_weights(record, record * kRecordBytes);
    }
    wait_for_earlier_kernels();
    barrier();
    ISOLINE_NO_UNROLL
    for (uint32_t stage = 0; stage + 1 < kStages; ++stage) {
      fetch</*kWithWeights=*/false>(stage * kDepth, stage);
    }
    uint32_t stage = 0;
    ISOLINE_NO_UNROLL
    for (uint32_t record = 0; record < records; record += kDepth) {
      wait_for_copies<kStages - 2>();
      barrier();  // All have the stage's copies, and are done with the stage before.
      fetch<true>(record + (kStages - 1) * kDepth, stage == 0 ? kStages - 1 : stage - 1);
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kDepth; ++i) {
        if (i == 0 || record + i < records) consume((stage * kDepth + i) * kRecordBytes);
      }
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    barrier();
  }

  // Calls copy(i) for this thread's share of kCount pieces.
  template <uint32_t kCount, typename Copy>
  ISOLINE_DEVICE static void share_out(Copy copy) {
    ISOLINE_UNROLL
    for (uint32_t first = 0; first < kCount; first += kThreads) {
      const uint32_t i = first + thread_index() % kThreads;
      if (first + kThreads <= kCount || i < kCount) copy(i);
    }
  }

  template <bool kWithWeights>
  ISOLINE_DEVICE void fetch(uint32_t first_record, uint32_t stage) const {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kDepth; ++i) {
      if (first_record + i >= args_.layout.records) break;
      if (kWithWeights) fetch_weights(first_record + i, (stage * kDepth + i) * kRecordBytes);
      fetch_activations(first_record + i, (stage * kDepth + i) * kRecordBytes);
    }
    commit_copies();
  }

  ISOLINE_DEVICE void fetch_weights(uint32_t record, uint32_t to) const {
    constexpr uint32_t kCodePieces = kCodeBytes / 16;
    constexpr uint32_t kScalePieces = (kStripBytes - kCodeBytes) / 16;
    const uint32_t live = task_.strips();
    const uint32_t record_bytes = is_quantized(kKind) ? args_.layout.record_bytes : kCodeBytes;
    const auto copy = [&](uint32_t strip, uint32_t offset) {
      if (strip >= live) return;
      const std::byte* from = task_.strip(strip);
      copy_async(to + strip_at(strip) + offset, from + (record * record_bytes + offset), 16);
    };
    share_out<kStrips * kCodePieces>(
        [&](uint32_t i) { copy(i / kCodePieces, i % kCodePieces * 16); });
    if constexpr (kScalePieces > 0) {
      share_out<kStrips * kScalePieces>([&](uint32_t i) {
        const uint32_t offset = kCodeBytes + i % kScalePieces * 16;
        if (offset < record_bytes) copy(i / kScalePieces, offset);
      });
    }
  }

  ISOLINE_DEVICE void fetch_activations(uint32_t record, uint32_t to) const {
    share_out<kSlabs * kTokens * 8>([&](uint32_t i) {
      const uint32_t slab = i / 8 / kTokens;
      const uint32_t token = i / 8 % kTokens;
      if (token >= task_.tokens()) return;
      PieceOfX(args_, (record * kSlabs + slab) * kRowBytes + i % 8 * 16)
          .fetch(input_row(token), to + slab_at(slab) + swizzled(token, i % 8));
    });
    if constexpr (takes_integers(kKind)) {
      constexpr uint32_t kPieces = record_blocks(kKind) / 2;
      share_out<kTokens * kPieces>([&](uint32_t i) {
        const uint32_t token = i / kPieces;
        const uint32_t offset = args_.x_bytes + (record * kPieces + i % kPieces) * 16;
        if (token >= task_.tokens()) return;
        copy_async(to + block_scale_at(token, i % kPieces * 2),
                   row_of(args_.x, input_row(token)) + offset, 16);
      });
    }
  }

  const GemmArgs& args_;
  const Task& task_;
};

}  // namespace isoline::backends::cuda::kernels
