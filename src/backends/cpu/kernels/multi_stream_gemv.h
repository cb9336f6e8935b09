#pragma once

#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/quant_gemm.h"
#include "backends/cpu/kernels/super_block_gemv.h"

// Matmuls of a few rows wait for memory, and a core reads several streams faster than one. So
// these take their panels in turns of a kilobyte. The sums wait in memory between turns, which
// leaves each chain, and so its bits, as it is.
namespace isoline::backends::cpu::ISOLINE_ISA {

// With more, the sums' trips to memory cost as much as the streams gain.
inline constexpr size_t kMultiStreamRows = kPrefersStreams ? 2 : 0;

template <typename Weight, typename Input, size_t kRows>
[[gnu::noinline]] void interleave_streams(const GemmArgs* args, size_t count) {
  constexpr size_t kVectors = tile_vectors(kRows);
  constexpr size_t kStepBytes = kPanelWidth * sizeof(Weight);
  constexpr size_t kTurnDepth = kTurnBytes / kStepBytes;
  const GemmArgs shape = args[0];  // A copy, which the stores below cannot alias.
  const size_t lead = lead_for(count);
  const auto take = [&](size_t k, size_t depth, bool accumulate) __attribute__((always_inline)) {
    for (const GemmArgs* p = args; p < args + count; ++p) {
      LinePrefetcher prefetcher{ahead_of(p->panel + k * kStepBytes, lead,
                                         p->panel + shape.depth * kStepBytes, p->prefetch_next)};
      Corner<Weight, Input> corner(*p, 0, k);
#pragma GCC unroll 1
      for (size_t channel = 0; channel < kPanelWidth; channel += kVectors * kLanes) {
        compute_tile<kRows, kVectors>(shape, corner.at(channel), depth, accumulate, prefetcher);
      }
    }
  };
  size_t k = (shape.depth - 1) % kTurnDepth + 1;  // The first turn is the short one.
  take(0, k, shape.accumulate);
  for (; k < shape.depth; k += kTurnDepth) take(k, kTurnDepth, true);
}

// One integer matmul, on its way through its panel.
template <Code kCode, Zero kZero, size_t kRows>
class IntegerStream {
 public:
  using Step = Dot<kCode>;
  static constexpr size_t kTurnsPerBlock = Step::kBlockBytes < 2 * kTurnBytes ? 1 : 2;
  static constexpr size_t kBytes = Step::kBlockBytes / kTurnsPerBlock;

  void start(const QuantGemmArgs& args, size_t lead) {
    w_ = args.panel;
    end_ = args.panel + args.panel_bytes;
    prefetch_next_ = args.prefetch_next;
    lead_ = lead;
    sums_ = args.sums;
    __builtin_memset(sums_, 0, kRows * kPanelWidth * sizeof(float));
  }

  [[gnu::always_inline]] void enter_group(IntegerFormat format) {
    LinePrefetcher prefetcher{ahead_of(w_, lead_, end_, prefetch_next_)};
    const std::byte* codes = read_group<kCode, kZero>(w_, format, group_);
    for (const std::byte* at = w_; at < codes; at += kCacheLine) prefetcher.keep_up<kCacheLine>();
    w_ = codes;
  }

  [[gnu::always_inline]] void take(size_t turn, const ActivationBlock* x) {
    constexpr size_t kParts = Step::kSteps / 2 / kTurnsPerBlock;
    constexpr size_t kPartBytes = kBytes / kParts;
    const std::byte* const w = w_;
    LinePrefetcher prefetcher{ahead_of(w, lead_, end_, prefetch_next_)};
#pragma GCC unroll 4
    for (size_t tile = 0; tile < kTiles; ++tile) {
      const size_t channel = tile * kVectors * kLanes;
      Words dots[kRows][kVectors];
      turn == 0 ? begin_dots<Step, kZero>(dots, x) : copy(waiting_[tile], dots);
#pragma GCC unroll 4
      for (size_t part = 0; part < kParts; ++part) {
        prefetcher.keep_up<kPartBytes / kTiles>();
        take_steps<Step, 2>(w - turn * kBytes + channel * kStepLength, x,
                            2 * (turn * kParts + part), dots);
      }
      turn + 1 == kTurnsPerBlock ? add_dots<Step, kZero>(dots, group_, x, channel, sums_)
                                 : copy(dots, waiting_[tile]);
    }
    w_ = w + kBytes;
  }

 private:
  static constexpr size_t kVectors = tile_vectors(kRows, Step::kTileSums);
  static constexpr size_t kTiles = kPanelWidth / kLanes / kVectors;
  using Dots = Words[kRows][kVectors];

  [[gnu::always_inline]] static void copy(const Dots& from, Dots& to) {
#pragma GCC unroll 32
    for (size_t i = 0; i < kRows * kVectors; ++i) {
      to[i / kVectors][i % kVectors] = from[i / kVectors][i % kVectors];
    }
  }

  GroupScales group_;
  Dots waiting_[kTiles];  // Between the turns of one block.
  const std::byte* w_;
  const std::byte* end_;
  const std::byte* prefetch_next_;
  size_t lead_;
  float* sums_;
};

template <Code kCode, Zero kZero, size_t kRows>
[[gnu::noinline]] void interleave_streams(const QuantGemmArgs* args, size_t count) {
  using Stream = IntegerStream<kCode, kZero, kRows>;
  const QuantGemmArgs shape = args[0];
  Stream streams[kMaxStreams];
  // Nibbles take long enough to multiply that their prefetches do not pile up.
  const size_t lead = lead_for(Dot<kCode>::kNibbles ? 1 : count);
  for (size_t i = 0; i < count; ++i) streams[i].start(args[i], lead);

  for (size_t block = 0, left_in_group = 0; block < shape.blocks; ++block, --left_in_group) {
    const bool enters_group = left_in_group == 0;
    if (enters_group) left_in_group = shape.blocks_per_group;
#pragma GCC unroll 2
    for (size_t turn = 0; turn < Stream::kTurnsPerBlock; ++turn) {
      for (Stream* stream = streams; stream < streams + count; ++stream) {
        if (turn == 0 && enters_group) stream->enter_group(shape.format);
        stream->take(turn, inputs_of(shape, block));
      }
    }
  }
}

inline size_t multi_stream_rows(const IntegerFormat* format) {
  const bool has_super_blocks = format != nullptr && format->blocks_per_scale > 1;
  return kPrefersStreams && has_super_blocks ? streamed_rows(format->code) : kMultiStreamRows;
}

inline void multi_stream_gemv(const GemmArgs* args, size_t count) {
  with_rows<kMultiStreamRows>(args->rows, [&]<size_t kRows>() {
    with_operands(*args, [&]<typename Weight, typename Input>() {
      interleave_streams<Weight, Input, kRows>(args, count);
    });
  });
}

inline void multi_stream_quant_gemv(const QuantGemmArgs* args, size_t count) {
  if (args->format.blocks_per_scale > 1) return stream_super_blocks(args, count);
  with_rows<kMultiStreamRows>(args->rows, [&]<size_t kRows>() {
    with_format(args->format, [&]<Code kCode, Zero kZero>() {
      interleave_streams<kCode, kZero, kRows>(args, count);
    });
  });
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
