#pragma once

#include "backends/cuda/kernels/picks.h"

// Which tile of a matmul a block has.
namespace isoline::backends::cuda::kernels {

// The picks that the blocks at this x have a part in.
ISOLINE_DEVICE ExpertSpan span_of(const GemmArgs& args, uint32_t x) {
  if (args.sorted.spans == nullptr) {
    return {0, args.first_pick, smaller(load(&args.rows->count), args.end_pick) - args.first_pick};
  }
  wait_for_earlier_kernels();
  const ExpertSpan span = load(args.sorted.spans + x / args.splits);
  return matrix_of(args.matrices[0], span.expert).strips != nullptr ? span : ExpertSpan{};
}

// One tile of a matmul. In a gated one, the two matrices' strips alternate.
template <uint32_t kChannels>
class GemmTask {
 public:
  static constexpr uint32_t kStrips = kChannels / kStripChannels;

  ISOLINE_DEVICE GemmTask(const GemmArgs& args, ExpertSpan picks, uint32_t y)
      : args_(args), picks_(picks) {
    matrix_ = y >= args.first_blocks[2] ? 2 : y >= args.first_blocks[1] ? 1 : 0;
    const uint32_t per_block = args.is_gated ? kStrips / 2 : kStrips;
    first_strip_ = (y - args.first_blocks[matrix_]) * per_block;
    strips_ = smaller(args.matrices[matrix_].first.strip_count - first_strip_, per_block);

    const size_t bytes = args.layout.strip_bytes();
    even_ = matrix(matrix_).strips + first_strip_ * bytes;
    odd_ = args.is_gated ? matrix(1).strips + first_strip_ * bytes : even_ + bytes;
    pair_stride_ = args.is_gated ? bytes : 2 * bytes;
  }

  // Strips and tokens beyond these are left as whatever shared memory holds, which reaches only
  // sums that are never stored.
  ISOLINE_DEVICE uint32_t strips() const { return args_.is_gated ? 2 * strips_ : strips_; }
  ISOLINE_DEVICE uint32_t tokens() const { return picks_.count; }

  ISOLINE_DEVICE const std::byte* strip(uint32_t i) const {
    return (i % 2 == 0 ? even_ : odd_) + i / 2 * pair_stride_;
  }
  ISOLINE_DEVICE uint32_t input_row(uint32_t token) const {
    return args_.picks_per_x == 1 ? pick_of(token) : pick_of(token) / args_.picks_per_x;
  }

  // A token that is not stored has kNoIndex.
  ISOLINE_DEVICE uint32_t stored_pick(uint32_t token) const {
    const uint32_t pick = token < tokens() ? pick_of(token) : kNoIndex;
    return pick >= args_.first_pick && pick < args_.end_pick ? pick : kNoIndex;
  }
  ISOLINE_DEVICE uint32_t first_channel(uint32_t strip) const {
    return (first_strip_ + (args_.is_gated ? strip / 2 : strip)) * kStripChannels;
  }
  ISOLINE_DEVICE const float* bias(uint32_t strip) const {
    if (args_.matrices[0].first.bias == nullptr && args_.matrices[1].first.bias == nullptr &&
        args_.matrices[2].first.bias == nullptr) {
      return nullptr;
    }
    return matrix(args_.is_gated ? strip % 2 : matrix_).bias;
  }
  ISOLINE_DEVICE Affine affine(uint32_t strip, uint32_t channel) const {
    const StripMatrix own =
        args_.leaves_raw ? StripMatrix() : matrix(args_.is_gated ? strip % 2 : matrix_);
    return {own.factors, own.bias, channel};
  }
  ISOLINE_DEVICE const Rows& out() const { return args_.outs[matrix_]; }

  ISOLINE_DEVICE void prefetch_residual(uint32_t token) const {
    prefetch_once(floats_of(args_.residual, pick_of(token)) + first_channel(0),
                  4 * kStripChannels * strips_);
  }

  // By one warp, for a tile of 32 channels and up to 8 tokens.
  ISOLINE_DEVICE void bring_residual_near() const {
    if (args_.residual.data == nullptr || lane_index() / 4 >= tokens()) return;
    const uint32_t own = lane_index() % 4 * 8;
    if (own >= strips_ * kStripChannels) return;
    prefetch_near(floats_of(args_.residual, pick_of(lane_index() / 4)) + first_channel(0) + own);
  }

  // The sums go through shared memory, so that each thread finishes four neighbouring channels.
  ISOLINE_DEVICE static uint32_t sum_at(uint32_t token, uint32_t channel) {
    return token * sums_stride(kChannels) + 4 * channel;
  }

 private:
  ISOLINE_DEVICE StripMatrix matrix(uint32_t index) const {
    return matrix_of(args_.matrices[index], picks_.expert);
  }
  ISOLINE_DEVICE uint32_t pick_of(uint32_t token) const {
    const uint32_t place = picks_.first + token;
    return args_.sorted.spans != nullptr ? load(args_.sorted.picks + place) : place;
  }

  const GemmArgs& args_;
  ExpertSpan picks_;
  uint32_t matrix_;
  uint32_t first_strip_;
  uint32_t strips_;  // Of each matrix.
  const std::byte* even_;
  const std::byte* odd_;
  size_t pair_stride_;
};

// Calls run(locate) for each tile at this place of the matmul's grid. locate() gives its task.
template <uint32_t kChannels, uint32_t kTokens, typename Run>
ISOLINE_DEVICE void for_each_tile(const GemmArgs& args, uint32_t x, uint32_t y, Run run,
                                  bool runs_if_empty = false) {
  const uint32_t split = args.sorted.spans == nullptr ? x : x % args.splits;
  ISOLINE_NO_UNROLL
  for (uint32_t done = split * kTokens;; done += args.splits * kTokens) {
    if (done >= span_of(args, x).count && !runs_if_empty) return;
    run([&] {
      const ExpertSpan span = span_of(args, x);
      const uint32_t count = smaller(span.count - smaller(done, span.count), kTokens);
      return GemmTask<kChannels>(args, {span.expert, span.first + done, count}, y);
    });
    if (args.sorted.spans == nullptr) return;
  }
}

// The same 16 bytes of any row of x.
struct PieceOfX {
  PieceOfX() = default;
  ISOLINE_DEVICE PieceOfX(const GemmArgs& args, uint32_t offset)
      : rows{args.x.data + offset, args.x.stride},
        bytes(smaller(args.x_bytes - smaller(offset, args.x_bytes), 16U)) {}

  ISOLINE_DEVICE void fetch(uint32_t row, uint32_t to) const {
    copy_async(to, row_of(rows, row), bytes);
  }

  Rows rows;
  uint32_t bytes;
};

}  // namespace isoline::backends::cuda::kernels
