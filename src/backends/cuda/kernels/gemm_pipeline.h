#pragma once

#include "backends/cuda/kernels/picks.h"

// What all matmuls share: the copies that feed shared memory, and the epilogue.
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
ISOLINE_DEVICE Floats2 load_scales(const MatrixLayout& layout, uint32_t record, uint32_t block,
                                   uint32_t row) {
  const DType type = layout.scale_type;
  const uint32_t index = scale_index(block >> layout.scale_shift, row);
  if (type == DType::kF32) return load_shared<Floats2>(record + kCodeBytes + 4 * index);
  if (is_float8(type)) {
    const uint32_t pair = load_shared<uint16_t>(record + kCodeBytes + index);
    return {widen(DType::kE4m3, pair), widen(DType::kE4m3, pair >> 8U)};
  }
  const auto pair = load_shared<uint32_t>(record + kCodeBytes + 2 * index);
  if (type == DType::kBf16) return {widen_bf16(pair), widen_bf16(pair >> 16U)};
  return {widen(DType::kF16, pair), widen(DType::kF16, pair >> 16U)};
}

// Tells when a block is the last of its group, where FP8's sums are scaled.
class GroupCounter {
 public:
  ISOLINE_DEVICE bool ends_group(const MatrixLayout& layout) {
    ++blocks_;
    if (++in_group_ < layout.blocks_per_group && blocks_ != layout.blocks) return false;
    in_group_ = 0;
    return true;
  }

 private:
  uint32_t blocks_ = 0;
  uint32_t in_group_ = 0;
};

// One thread block's tile of a matmul. In a gated one, the two matrices' strips alternate.
template <GemmFamily kFamily, uint32_t kVariant>
class GemmPipeline {
 public:
  static constexpr uint32_t kChannels = tile_of(kFamily, kVariant).channels;
  static constexpr uint32_t kTokens = tile_of(kFamily, kVariant).tokens;
  static constexpr uint32_t kChannelWarps = tile_of(kFamily, kVariant).channel_warps;
  static constexpr uint32_t kTokenWarps = tile_of(kFamily, kVariant).token_warps;
  static constexpr WeightKind kKind = kFamily.kind;

  // `tile` has no more than kTokens picks.
  ISOLINE_DEVICE GemmPipeline(const GemmArgs& args, ExpertSpan tile)
      : args_(args), expert_(tile.expert), tokens_(tile.count) {
    matrix_ = block_y() >= args.first_blocks[2] ? 2 : block_y() >= args.first_blocks[1] ? 1 : 0;
    const uint32_t per_block = args.is_gated ? kStrips / 2 : kStrips;
    first_strip_ = (block_y() - args.first_blocks[matrix_]) * per_block;
    strips_ = smaller(args.matrices[matrix_].first.strip_count - first_strip_, per_block);

    const size_t bytes = args.layout.strip_bytes();
    even_ = matrix(matrix_).strips + first_strip_ * bytes;
    odd_ = args.is_gated ? matrix(1).strips + first_strip_ * bytes : even_ + bytes;
    pair_stride_ = args.is_gated ? bytes : 2 * bytes;

    for (uint32_t token = thread_index(); token < tokens_; token += kThreads) {
      const uint32_t place = tile.first + token;
      const uint32_t pick = args.sorted.spans != nullptr ? load(args.sorted.picks + place) : place;
      store_shared(kPicksAt + 8 * token, Words2{pick, pick / args.picks_per_x});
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

  // Calls consume(offset) with each record in turn. Strips and tokens beyond the matrix are left as
  // whatever shared memory holds, which reaches only sums that are never stored.
  template <typename Consume>
  ISOLINE_DEVICE void run(Consume consume) const {
    // The first weights are on their way while the kernel before this one still runs.
    const uint32_t ahead = smaller((kStages - 1) * kDepth, args_.layout.records);
    ISOLINE_NO_UNROLL
    for (uint32_t record = 0; record < ahead; ++record)
      fetch_weights(record, record * kRecordBytes);
    wait_for_earlier_kernels();
    barrier();
    ISOLINE_NO_UNROLL
    for (uint32_t stage = 0; stage + 1 < kStages; ++stage) {
      fetch</*kWithWeights=*/false>(stage * kDepth, stage);
    }
    uint32_t stage = 0;
    ISOLINE_NO_UNROLL
    for (uint32_t record = 0; record < args_.layout.records; record += kDepth) {
      wait_for_copies<kStages - 2>();
      barrier();  // All have the stage's copies, and all are done with the stage before it.
      fetch<true>(record + (kStages - 1) * kDepth, stage == 0 ? kStages - 1 : stage - 1);
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kDepth; ++i) {
        if (i == 0 || record + i < args_.layout.records)
          consume((stage * kDepth + i) * kRecordBytes);
      }
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    barrier();
  }

  ISOLINE_DEVICE static void put_sum(uint32_t token, uint32_t channel, float sum) {
    store_shared(token * kSumsStride + 4 * channel, sum);
  }

  // Takes the sums through shared memory, so that each thread finishes four neighbouring channels.
  ISOLINE_DEVICE void finish() const {
    constexpr uint32_t kBatch = kTokens * kChannels >= 16 * kThreads ? 4 : 1;
    barrier();
    const uint32_t quads = args_.is_gated ? kChannels / 8 : kChannels / 4;
    const uint32_t own = thread_index() % quads * 4;
    if (own >= strips_ * kStripChannels) return;
    const uint32_t channel = first_strip_ * kStripChannels + own;
    const uint32_t at = 4 * (args_.is_gated ? own + own / kStripChannels * kStripChannels : own);
    const Affine first = affine(matrix_, channel);
    const Affine second = affine(args_.is_gated ? 1 : matrix_, channel);

    const uint32_t step = kThreads / quads;
    ISOLINE_NO_UNROLL
    for (uint32_t start = thread_index() / quads; start < tokens_; start += kBatch * step) {
      Floats4 residuals[kBatch] = {};  // Asked for together, to hide their latency.
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kBatch; ++i) {
        if (args_.residual.data == nullptr || start + i * step >= tokens_) continue;
        residuals[i] = load_quad(args_.residual, start + i * step, channel);
      }
      ISOLINE_NO_UNROLL
      for (uint32_t i = 0, token = start; i < kBatch && token < tokens_; ++i, token += step) {
        Floats4 y = finish_quad(token, channel, at, first, second);
        if (args_.residual.data != nullptr) y = plus(y, residuals[0]);
        if (const uint32_t pick = pick_of(token);
            pick >= args_.first_pick && pick < args_.end_pick) {
          store_elements(args_.outs[matrix_], pick, channel, y);
        }
        ISOLINE_UNROLL
        for (uint32_t later = 1; later < kBatch; ++later) residuals[later - 1] = residuals[later];
      }
    }
  }

 private:
  static constexpr GemmMemory kMemory{kFamily, tile_of(kFamily, kVariant)};
  static constexpr uint32_t kThreads = tile_of(kFamily, kVariant).threads();
  static constexpr uint32_t kDepth = tile_of(kFamily, kVariant).depth;
  static constexpr uint32_t kStrips = kChannels / kStripChannels;
  static constexpr uint32_t kStages = kMemory.stages;
  static constexpr uint32_t kSlabs = kMemory.slabs;
  static constexpr uint32_t kStripBytes = kMemory.strip_bytes;
  static constexpr uint32_t kRecordBytes = kMemory.record_bytes;
  static constexpr uint32_t kXAt = kMemory.x_at;
  static constexpr uint32_t kXScalesAt = kMemory.x_scales_at;
  static constexpr uint32_t kXScalesStride = kMemory.x_scales_stride;
  static constexpr uint32_t kSumsStride = kMemory.sums_stride;
  static constexpr uint32_t kPicksAt = kMemory.picks_at;
  static_assert(kStages >= 2 && kMemory.bytes <= 99 * 1024, "the least that any of the GPUs has");

  ISOLINE_DEVICE StripMatrix matrix(uint32_t index) const {
    return matrix_of(args_.matrices[index], expert_);
  }
  ISOLINE_DEVICE Affine affine(uint32_t index, uint32_t channel) const {
    const StripMatrix own = args_.leaves_raw ? StripMatrix() : matrix(index);
    return {own.factors, own.bias, channel};
  }
  ISOLINE_DEVICE static uint32_t pick_of(uint32_t token) {
    return load_shared<uint32_t>(kPicksAt + 8 * token);
  }
  ISOLINE_DEVICE const std::byte* input_of(uint32_t token) const {
    return row_of(args_.x, load_shared<uint32_t>(kPicksAt + 8 * token + 4));
  }

  ISOLINE_DEVICE static Floats4 load_quad(const Rows& rows, uint32_t token, uint32_t channel) {
    return load_as<Floats4>(floats_of(rows, pick_of(token)) + channel);
  }

  ISOLINE_DEVICE Floats4 finish_quad(uint32_t token, uint32_t channel, uint32_t at,
                                     const Affine& first, const Affine& second) const {
    at += token * kSumsStride;
    auto y = load_shared<Floats4>(at);
    if (args_.partial.data != nullptr) y = plus(y, load_quad(args_.partial, token, channel));
    y = first(y);
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 4; ++i) y[i] = activate(args_.fn, y[i]);
    if (args_.is_gated) y = times(y, second(load_shared<Floats4>(at + 4 * kStripChannels)));
    if (args_.multiplier.data == nullptr) return y;
    return times(y, load_quad(args_.multiplier, token, channel));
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
    const uint32_t live = args_.is_gated ? 2 * strips_ : strips_;
    const uint32_t record_bytes = is_quantized(kKind) ? args_.layout.record_bytes : kCodeBytes;
    const auto copy = [&](uint32_t strip, uint32_t offset) {
      if (strip >= live) return;
      const std::byte* from = (strip % 2 == 0 ? even_ : odd_) + strip / 2 * pair_stride_;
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
      const uint32_t offset = (record * kSlabs + slab) * kRowBytes + i % 8 * 16;
      const uint32_t bytes = smaller(args_.x_bytes - smaller(offset, args_.x_bytes), 16U);
      if (token >= tokens_) return;
      copy_async(to + slab_at(slab) + swizzled(token, i % 8), input_of(token) + offset, bytes);
    });
    if constexpr (takes_integers(kKind)) {
      constexpr uint32_t kPieces = record_blocks(kKind) / 2;
      share_out<kTokens * kPieces>([&](uint32_t i) {
        const uint32_t token = i / kPieces;
        const uint32_t offset = args_.x_bytes + (record * kPieces + i % kPieces) * 16;
        if (token >= tokens_) return;
        copy_async(to + block_scale_at(token, i % kPieces * 2), input_of(token) + offset, 16);
      });
    }
  }

  const GemmArgs& args_;
  uint32_t expert_;
  uint32_t tokens_;
  uint32_t matrix_;
  uint32_t first_strip_;
  uint32_t strips_;  // Of each matrix.
  const std::byte* even_;
  const std::byte* odd_;
  size_t pair_stride_;
};

}  // namespace isoline::backends::cuda::kernels
