#pragma once

#include "backends/cuda/kernels/picks.h"

// What all matmuls share: which tile a block has, and the epilogue.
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
    return pick_of(token) / args_.picks_per_x;
  }

  // For an epilogue that has the sums in registers. A token that is not stored has kNoIndex.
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
  ISOLINE_DEVICE const Rows& out() const { return args_.outs[matrix_]; }

  ISOLINE_DEVICE void prefetch_residual(uint32_t token) const {
    if (args_.residual.data == nullptr) return;
    prefetch_once(floats_of(args_.residual, pick_of(token)) + first_channel(0),
                  4 * kStripChannels * strips_);
  }

  // The sums go through shared memory, so that each thread finishes four neighbouring channels.
  ISOLINE_DEVICE static uint32_t sum_at(uint32_t token, uint32_t channel) {
    return token * sums_stride(kChannels) + 4 * channel;
  }

  // Finishes and stores kTokens tokens from `first` on, whose sums are at `sums`.
  template <uint32_t kTokens, uint32_t kThreads>
  ISOLINE_DEVICE void finish(uint32_t sums, uint32_t first) const {
    constexpr uint32_t kBatch = kTokens * kChannels >= 16 * kThreads ? 4 : 1;
    const uint32_t quads = args_.is_gated ? kChannels / 8 : kChannels / 4;
    const uint32_t own = thread_index() % quads * 4;
    if (own >= strips_ * kStripChannels) return;
    const uint32_t channel = first_strip_ * kStripChannels + own;
    const uint32_t column = args_.is_gated ? own + own / kStripChannels * kStripChannels : own;
    const Affine gate = affine(matrix_, channel);
    const Affine up = affine(args_.is_gated ? 1 : matrix_, channel);

    const uint32_t step = kThreads / quads;
    const uint32_t end = smaller(tokens(), first + kTokens);
    ISOLINE_NO_UNROLL
    for (uint32_t start = first + thread_index() / quads; start < end; start += kBatch * step) {
      Floats4 residuals[kBatch] = {};  // Asked for together, to hide their latency.
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kBatch; ++i) {
        if (args_.residual.data == nullptr || start + i * step >= end) continue;
        residuals[i] = load_quad(args_.residual, pick_of(start + i * step), channel);
      }
      ISOLINE_NO_UNROLL
      for (uint32_t i = 0, token = start; i < kBatch && token < end; ++i, token += step) {
        const uint32_t pick = pick_of(token);
        Floats4 y = finish_quad(pick, channel, sums + sum_at(token - first, column), gate, up);
        if (args_.residual.data != nullptr) y = plus(y, residuals[0]);
        if (pick >= args_.first_pick && pick < args_.end_pick) {
          store_elements(args_.outs[matrix_], pick, channel, y);
        }
        ISOLINE_UNROLL
        for (uint32_t later = 1; later < kBatch; ++later) residuals[later - 1] = residuals[later];
      }
    }
  }

 private:
  ISOLINE_DEVICE StripMatrix matrix(uint32_t index) const {
    return matrix_of(args_.matrices[index], picks_.expert);
  }
  ISOLINE_DEVICE Affine affine(uint32_t index, uint32_t channel) const {
    const StripMatrix own = args_.leaves_raw ? StripMatrix() : matrix(index);
    return {own.factors, own.bias, channel};
  }
  ISOLINE_DEVICE uint32_t pick_of(uint32_t token) const {
    const uint32_t place = picks_.first + token;
    return args_.sorted.spans != nullptr ? load(args_.sorted.picks + place) : place;
  }

  ISOLINE_DEVICE static Floats4 load_quad(const Rows& rows, uint32_t pick, uint32_t channel) {
    return load_as<Floats4>(floats_of(rows, pick) + channel);
  }

  ISOLINE_DEVICE Floats4 finish_quad(uint32_t pick, uint32_t channel, uint32_t at,
                                     const Affine& gate, const Affine& up) const {
    auto y = load_shared<Floats4>(at);
    if (args_.partial.data != nullptr) y = plus(y, load_quad(args_.partial, pick, channel));
    y = gate(y);
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 4; ++i) y[i] = activate(args_.fn, y[i]);
    if (args_.is_gated) y = times(y, up(load_shared<Floats4>(at + 4 * kStripChannels)));
    if (args_.multiplier.data == nullptr) return y;
    return times(y, load_quad(args_.multiplier, pick, channel));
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
ISOLINE_DEVICE void for_each_tile(const GemmArgs& args, uint32_t x, uint32_t y, Run run) {
  ISOLINE_NO_UNROLL
  for (uint32_t done = x % args.splits * kTokens;; done += args.splits * kTokens) {
    if (done >= span_of(args, x).count) return;
    run([&] {
      const ExpertSpan span = span_of(args, x);
      return GemmTask<kChannels>(
          args, {span.expert, span.first + done, smaller(span.count - done, kTokens)}, y);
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
