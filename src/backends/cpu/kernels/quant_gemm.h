#pragma once

#include "backends/cpu/kernels/group_scales.h"
#include "backends/cpu/kernels/prefetch.h"
#if defined(ISOLINE_HAS_AMX)
#include "backends/cpu/kernels/amx_gemm.h"
#endif

// Matmuls of integer weights and rounded inputs.
namespace isoline::backends::cpu::ISOLINE_ISA {

// Adds one or two of a block's steps, from `first` on.
template <typename Step, size_t kSteps, size_t kRows, size_t kVectors, typename Block>
[[gnu::always_inline]] inline void take_steps(const std::byte* w, const Block* x, size_t first,
                                              Words (&dots)[kRows][kVectors]) {
  const size_t at = first * kStepLength;
#if defined(ISOLINE_HAS_MATRIX_DOT)
  static_assert(kSteps == 2);
  if constexpr (kRows % 2 == 0) {
#pragma GCC unroll 16
    for (size_t i = 0; i < kRows / 2 * kVectors; ++i) {
      const size_t r = i % (kRows / 2) * 2;
      const size_t v = i / (kRows / 2);
      const std::byte* own = w + v * sizeof(Words);
      dot_squares(Step::weights(own, first, 0), Step::weights(own, first, 1), x[r].codes + at,
                  x[r + 1].codes + at, dots[r][v], dots[r + 1][v]);
    }
    return forget_loads();
  }
#endif
#pragma GCC unroll 2
  for (size_t step = 0; step < kSteps; ++step) {
#pragma GCC unroll 32
    for (size_t i = 0; i < kRows * kVectors; ++i) {
      const auto [r, v] = place_in_tile<kRows, kVectors>(i);
      dots[r][v] = Step::accumulate(Step::weights(w + v * sizeof(Words), first, step),
                                    splat_word(x[r].codes + at + step * kStepLength), dots[r][v]);
    }
    forget_loads();
  }
}

// Puts the sums in the order in which those steps want them, or back.
template <size_t kRows, size_t kVectors>
[[gnu::always_inline]] inline void reorder([[maybe_unused]] Words (&dots)[kRows][kVectors]) {
#if defined(ISOLINE_HAS_MATRIX_DOT)
  if constexpr (kRows % 2 == 0) {
#pragma GCC unroll 16
    for (size_t i = 0; i < kRows / 2 * kVectors; ++i) {
      exchange_halves(dots[i / kVectors * 2][i % kVectors],
                      dots[i / kVectors * 2 + 1][i % kVectors]);
    }
  }
#endif
}

// What the weights' zero adds to each of a row's dots.
template <Zero kZero>
[[gnu::always_inline]] inline Words start_of(const ActivationBlock& x) {
  return kZero == Zero::kMiddle ? splat_word(&x.start) : Words{};
}

template <typename Step, Zero kZero, size_t kRows, size_t kVectors>
[[gnu::always_inline]] inline void begin_dots(Words (&dots)[kRows][kVectors],
                                              const ActivationBlock* x) {
#pragma GCC unroll 32
  for (size_t i = 0; i < kRows * kVectors; ++i) {
    dots[i / kVectors][i % kVectors] = Step::begin(start_of<kZero>(x[i / kVectors]));
  }
  reorder(dots);
}

// Scales a block's dots, and adds them to the sums from `channel` on.
template <typename Step, Zero kZero, size_t kRows, size_t kVectors>
[[gnu::always_inline]] inline void add_dots(Words (&dots)[kRows][kVectors],
                                            const GroupScales& group, const ActivationBlock* x,
                                            size_t channel, float* sums) {
  reorder(dots);
#pragma GCC unroll 8
  for (size_t r = 0; r < kRows; ++r) {
    const Words start = start_of<kZero>(x[r]);
    const InputScales input(x[r]);
#pragma GCC unroll 16
    for (size_t v = 0; v < kVectors; ++v) {
      const size_t at = channel + v * kLanes;
      float* sum = sums + r * kPanelWidth + at;
      store(add_dot<kZero>(Step::end(dots[r][v], start), group, at, input, load(sum)), sum);
    }
  }
}

// Adds one block to kRows by kVectors of sums, starting from `channel`.
template <typename Step, Zero kZero, size_t kRows, size_t kVectors>
[[gnu::always_inline]] inline void add_tile(const std::byte* block, const GroupScales& group,
                                            const ActivationBlock* x, size_t channel, float* sums,
                                            Prefetcher& prefetcher) {
  constexpr bool kStreams = Step::kIsStored && kVectors * kLanes == kPanelWidth;
  constexpr size_t kSteps = kStreams && !Step::kNibbles ? 1 : 2;
  constexpr size_t kParts = Step::kSteps / kSteps;
  constexpr size_t kPartBytes = Step::kBlockBytes / kParts;
  Words dots[kRows][kVectors];
  begin_dots<Step, kZero>(dots, x);
  const auto take_part = [&](size_t part) __attribute__((always_inline)) {
    constexpr size_t kBytesRead = kPartBytes * kVectors * kLanes / kPanelWidth;
    kStreams || kBytesRead <= kCacheLine ? prefetcher.keep_up<kBytesRead>()
                                         : prefetcher.keep_up_sparingly<kBytesRead>();
    take_steps<Step, kSteps>(block + channel * kStepLength, x, kSteps * part, dots);
  };
  // A tile as wide as the panel reads from memory. Unrolled, each of its loads would advance by a
  // whole block, which misleads the processor's own prefetcher and costs a sixth of the bandwidth.
  // High bits need constant shifts even so.
  if constexpr (kStreams && Step::kHighBits == 0) {
#pragma GCC unroll 1
    for (size_t part = 0; part < kParts; ++part) take_part(part);
  } else {
#pragma GCC unroll 4
    for (size_t part = 0; part < kParts; ++part) take_part(part);
  }
  add_dots<Step, kZero>(dots, group, x, channel, sums);
}

// Adds one block to `rows` rows of sums: in tiles of kRows, and then one of what is left.
template <typename Step, Zero kZero, size_t kSums, size_t kRows>
[[gnu::always_inline]] inline void add_block(const std::byte* block, const GroupScales& group,
                                             const ActivationBlock* x, size_t rows, float* sums,
                                             Prefetcher& prefetcher) {
  constexpr size_t kVectors = tile_vectors(kRows, kSums);
  for (; rows >= kRows; rows -= kRows, x += kRows, sums += kRows * kPanelWidth) {
#pragma GCC unroll 1
    for (size_t channel = 0; channel < kPanelWidth; channel += kVectors * kLanes) {
      add_tile<Step, kZero, kRows, kVectors>(block, group, x, channel, sums, prefetcher);
    }
  }
  if constexpr (kRows > 1) {
    if (rows > 0) add_block<Step, kZero, kSums, kRows - 1>(block, group, x, rows, sums, prefetcher);
  }
}

// The scaling of a small tile overlaps the matmuls of the next, which gains a fifth on Zen 5. Ice
// Lake, which lacks BF16, runs short of instructions first, and gains as much from a wider one.
template <typename Step>
inline constexpr size_t kSharedSums =
    kLanes != 16 ? Step::kTileSums : (kBf16Operands == Encoding::kBf16 ? 8 : 16);
template <typename Step>
inline constexpr size_t kSharedRows =
    kLanes == 16 ? 4 : kMaxTileRows * Step::kTileSums / kAccumulators;

template <typename Step, Zero kZero>
[[gnu::noinline]] void add_unpacked_block(const std::byte* block, const GroupScales& group,
                                          const ActivationBlock* x, size_t rows, float* sums,
                                          Prefetcher prefetcher) {
  add_block<Step, kZero, kSharedSums<Step>, kSharedRows<Step>>(block, group, x, rows, sums,
                                                               prefetcher);
}

// Up to this many rows unpack their weights in registers. More share that work through memory.
inline constexpr size_t kMaxDirectRows = 2;

// The sums start again with every block, so they live in memory whatever the order of the loops.
// With blocks outermost, the weights and the inputs are each one stream, read once.
template <Code kCode, Zero kZero, bool kIsDirect>
[[gnu::noinline]] void multiply_blocks(const QuantGemmArgs& args) {
  using Stored = Dot<kCode>;
  using Unpacked = UnpackedDot<SumFor<kCode>, Stored::kLength>;
  const QuantGemmArgs p = args;  // A copy, which the stores below cannot alias.
  const std::byte* const end = p.panel + p.panel_bytes;
  const size_t tiles = (p.rows + kSharedRows<Unpacked> - 1) / kSharedRows<Unpacked>;
  Prefetcher prefetcher(p.panel,
                        kIsDirect ? 1 : tiles * Unpacked::kBlockBytes / Stored::kBlockBytes);
  const size_t lead = (p.rows > kMaxTileRows ? 4 : 2) * kStreamBytes;
  GroupScales group;
  __builtin_memset(p.sums, 0, p.rows * kPanelWidth * sizeof(float));

  const std::byte* w = p.panel;
  for (size_t block = 0, left_in_group = 0; block < p.blocks; ++block, --left_in_group) {
    const uintptr_t ahead = ahead_of(w, lead, end, p.prefetch_next);
    size_t header = 0;
    if (left_in_group == 0) {
      const std::byte* codes = read_group<kCode, kZero>(w, p.format, group);
      for (; w < codes; w += kCacheLine, header += kCacheLine) prefetch(ahead + header);
      left_in_group = p.blocks_per_group;
    }
    prefetcher.restart(ahead + header);
    const ActivationBlock* x = inputs_of(p, block);
    if constexpr (kIsDirect) {
      add_block<Stored, kZero, Stored::kTileSums, kMaxDirectRows>(w, group, x, p.rows, p.sums,
                                                                  prefetcher);
    } else if constexpr (!Stored::kNibbles && Stored::kBias == 0) {
      add_unpacked_block<Unpacked, kZero>(w, group, x, p.rows, p.sums, prefetcher);
    } else {
      Words unpacked[Stored::kSteps][kPanelWidth / kLanes];
      for (size_t v = 0; v < kPanelWidth / kLanes; ++v) {
#pragma GCC unroll 8
        for (size_t step = 0; step < Stored::kSteps; ++step)
          unpacked[step][v] = Stored::weights(w + v * sizeof(Words), 0, step);
      }
      add_unpacked_block<Unpacked, kZero>(reinterpret_cast<std::byte*>(unpacked), group, x, p.rows,
                                          p.sums, prefetcher);
    }
    w += Stored::kBlockBytes;
  }
}

template <Code kCode, Zero kZero>
void multiply_codes(const QuantGemmArgs& args) {
  constexpr size_t kMaxRowsAtOnce = 48;  // Their sums stay in L1 beside a block of weights.
  size_t done = 0;
  const auto take_rows = [&](size_t count) {
    QuantGemmArgs part = args;
    part.x = inputs_of(args, 0) + done;
    part.sums += done * kPanelWidth;
    part.rows = count;
    done += count;
    if (done < args.rows) part.prefetch_next = args.panel;
    return part;
  };
#if defined(ISOLINE_HAS_AMX)
  if constexpr (amx::takes(kCode)) {
    const size_t rows = args.rows / amx::kRows * amx::kRows;
    if (rows >= amx::kFewestRows) amx::multiply<kCode, kZero>(take_rows(rows));
  }
#endif
  while (done < args.rows) {
    const QuantGemmArgs part = take_rows(smaller(kMaxRowsAtOnce, args.rows - done));
    part.rows <= kMaxDirectRows ? multiply_blocks<kCode, kZero, true>(part)
                                : multiply_blocks<kCode, kZero, false>(part);
  }
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
