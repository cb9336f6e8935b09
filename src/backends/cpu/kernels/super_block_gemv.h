#pragma once

#include "backends/cpu/kernels/quant_gemm.h"
#include "backends/cpu/kernels/super_blocks.h"

// Matmuls over super-blocks for so few rows that memory sets the pace. They unpack in registers.
namespace isoline::backends::cpu::ISOLINE_ISA {

// One matmul, on its way through its panel. A turn is a block of nibbles, or half a block of bytes.
template <Code kCode, size_t kRows>
class SuperBlockStream {
 public:
  using Step = Dot<kCode>;
  static constexpr size_t kTurnsPerBlock = Step::kBlockBytes / kTurnBytes;

  void start(const QuantGemmArgs& args, size_t lead) {
    reader_.start(args, Step::kNibbles ? 0 : Step::kZero);
    end_ = args.panel + args.panel_bytes;
    prefetch_next_ = args.prefetch_next;
    lead_ = lead;
    sums_ = args.sums;
    __builtin_memset(sums_, 0, kRows * kPanelWidth * sizeof(float));
    __builtin_memset(totals_, 0, sizeof totals_);
  }

  [[gnu::always_inline]] void enter(size_t blocks) {
    const std::byte* header = reader_.at();
    LinePrefetcher prefetcher = ahead();
    reader_.enter(blocks);
    for (; header < reader_.at(); header += kCacheLine) prefetcher.keep_up<kCacheLine>();
  }

  // `turn` counts from the start of the super-block.
  [[gnu::always_inline]] void take(size_t turn, const ActivationSuperBlock* x) {
    const std::byte* sub_scales = nullptr;
    if constexpr (Step::kNibbles) {
      ahead().template keep_up<kCacheLine>();
      sub_scales = reader_.take_sub_scales();
    }
    LinePrefetcher prefetcher = ahead();
    const std::byte* w = reader_.take(kTurnBytes) - turn * kTurnBytes;
#pragma GCC unroll 4
    for (size_t tile = 0; tile < kTiles; ++tile) {
      const size_t channel = tile * kVectors * kLanes;
      Words dots[kRows][kVectors];
      each_in_tile<kRows, kVectors>([&](size_t r, size_t v) {
        dots[r][v] = Step::kNibbles ? splat_word(x[r].block_starts + turn) : totals_[tile][r][v];
      });
      add_turn(w + channel * kStepLength, x, turn * kTurnSteps, dots, prefetcher);
      each<kVectors>([&](size_t v) {
        if constexpr (Step::kNibbles) {
          const Words factors = Step::sub_scales(sub_scales + channel + v * kLanes);
          each<kRows>([&](size_t r) {
            dots[r][v] = Step::add_scaled(dots[r][v], factors, totals_[tile][r][v]);
          });
        }
        each<kRows>([&](size_t r) { totals_[tile][r][v] = dots[r][v]; });
      });
    }
  }

  [[gnu::always_inline]] void leave(const ActivationSuperBlock* x) {
    each<kTiles>([&](size_t tile) {
      add_totals<Zero::kStored>(totals_[tile], reader_.group(), x, tile * kVectors * kLanes, sums_,
                                sums_);
      each_in_tile<kRows, kVectors>([&](size_t r, size_t v) { totals_[tile][r][v] = Words{}; });
    });
  }

 private:
  static constexpr size_t kVectors = tile_vectors(kRows, Step::kTileSums);
  static constexpr size_t kTiles = kPanelWidth / kLanes / kVectors;
  static constexpr size_t kTurnSteps = Step::kSteps / kTurnsPerBlock;

  LinePrefetcher ahead() const { return {ahead_of(reader_.at(), lead_, end_, prefetch_next_)}; }

  [[gnu::always_inline]] static void add_turn(const std::byte* w, const ActivationSuperBlock* x,
                                              size_t first, Words (&dots)[kRows][kVectors],
                                              LinePrefetcher& prefetcher) {
    // As in add_tile, the loop over one wide stream stays rolled.
    constexpr bool kIsRolled = !kPrefersStreams && kTiles == 1;
    constexpr size_t kSteps = kIsRolled && !Step::kNibbles ? 1 : 2;
    const auto take_part = [&](size_t step) __attribute__((always_inline)) {
      prefetcher.keep_up<kTurnBytes * kSteps / kTurnSteps / kTiles>();
      take_steps<Step, kSteps>(w, x, first + step, dots);
    };
    reorder(dots);
    if constexpr (kIsRolled) {
#pragma GCC unroll 1
      for (size_t step = 0; step < kTurnSteps; step += kSteps) take_part(step);
    } else {
#pragma GCC unroll 4
      for (size_t step = 0; step < kTurnSteps; step += kSteps) take_part(step);
    }
    reorder(dots);
  }

  SuperBlockReader<kCode> reader_;
  Words totals_[kTiles][kRows][kVectors];
  const std::byte* end_;
  const std::byte* prefetch_next_;
  size_t lead_;
  float* sums_;
};

template <Code kCode, size_t kRows>
[[gnu::noinline]] void interleave_super_blocks(const QuantGemmArgs* args, size_t count) {
  using Stream = SuperBlockStream<kCode, kRows>;
  const QuantGemmArgs shape = args[0];
  Stream streams[kMaxStreams];
  // Nibbles take long enough to multiply that their prefetches do not pile up.
  const size_t lead = count == 1 ? 2 * kStreamBytes : lead_for(Dot<kCode>::kNibbles ? 1 : count);
  for (size_t i = 0; i < count; ++i) streams[i].start(args[i], lead);

  const size_t per_scale = shape.format.blocks_per_scale;
  for (size_t index = 0; index * per_scale < shape.blocks; ++index) {
    const size_t blocks = smaller(per_scale, shape.blocks - index * per_scale);
    const size_t turns = blocks * Stream::kTurnsPerBlock;
    const auto* x = inputs_of<ActivationSuperBlock>(shape, index);
    for (size_t turn = 0; turn < turns; ++turn) {
      for (Stream* stream = streams; stream < streams + count; ++stream) {
        if (turn == 0) stream->enter(blocks);
        stream->take(turn, x);
        if (turn + 1 == turns) stream->leave(x);
      }
    }
  }
}

// The most rows that are faster this way than in tiles, as timed on Zen 3.
constexpr size_t streamed_rows(Code code) { return code == Code::kUint8 ? 2 : 5; }

inline void stream_super_blocks(const QuantGemmArgs* args, size_t count) {
  const auto stream = [&]<Code kCode>() {
    with_rows<streamed_rows(kCode)>(
        args->rows, [&]<size_t kRows>() { interleave_super_blocks<kCode, kRows>(args, count); });
  };
  args->format.code == Code::kUint8 ? stream.template operator()<Code::kUint8>()
                                    : stream.template operator()<Code::kUint4>();
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
