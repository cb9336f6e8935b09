#pragma once

#include "backends/cpu/kernels/group_scales.h"
#include "backends/cpu/kernels/prefetch.h"
#if defined(ISOLINE_HAS_AMX)
#include "backends/cpu/kernels/amx_gemm.h"
#endif

// Matmuls of integer weights and rounded inputs.
namespace isoline::backends::cpu::ISOLINE_ISA {

// Adds one or two steps from `w` on, which meet the inputs from `at` on.
template <Code kCode, size_t kSteps, size_t kRows, size_t kVectors>
[[gnu::always_inline]] inline void take_steps(const std::byte* w, const ActivationBlock* x,
                                              size_t at, Words (&dots)[kRows][kVectors]) {
  using Step = Dot<kCode>;
#if defined(ISOLINE_HAS_MATRIX_DOT)
  static_assert(kSteps == 2);
  if constexpr (kRows % 2 == 0) {
#pragma GCC unroll 16
    for (size_t i = 0; i < kRows / 2 * kVectors; ++i) {
      const size_t r = i % (kRows / 2) * 2;
      const size_t v = i / (kRows / 2);
      const std::byte* own = w + v * sizeof(Words);
      dot_squares(Step::weights(own, 0), Step::weights(own, 1), x[r].codes + at,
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
      dots[r][v] = Step::accumulate(Step::weights(w + v * sizeof(Words), step),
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
template <Code kCode, bool kZeros>
[[gnu::always_inline]] inline Words start_of(const ActivationBlock& x) {
  return kZeros || Dot<kCode>::kZero == 0 ? Words{} : splat_word(&x.start);
}

template <Code kCode, bool kZeros, size_t kRows, size_t kVectors>
[[gnu::always_inline]] inline void begin_dots(Words (&dots)[kRows][kVectors],
                                              const ActivationBlock* x) {
#pragma GCC unroll 32
  for (size_t i = 0; i < kRows * kVectors; ++i) {
    dots[i / kVectors][i % kVectors] = Dot<kCode>::begin(start_of<kCode, kZeros>(x[i / kVectors]));
  }
  reorder(dots);
}

// Scales a block's dots, and adds them to the sums from `channel` on.
template <Code kCode, bool kZeros, size_t kRows, size_t kVectors>
[[gnu::always_inline]] inline void add_dots(Words (&dots)[kRows][kVectors],
                                            const GroupScales& group, const ActivationBlock* x,
                                            size_t channel, float* sums) {
  reorder(dots);
#pragma GCC unroll 8
  for (size_t r = 0; r < kRows; ++r) {
    const Floats input_scale = splat(x[r].scale);
    const Words start = start_of<kCode, kZeros>(x[r]);
    const Floats minus_sum = to_floats(splat_word(&x[r].start));
#pragma GCC unroll 16
    for (size_t v = 0; v < kVectors; ++v) {
      const size_t at = channel + v * kLanes;
      Floats dot = to_floats(Dot<kCode>::end(dots[r][v], start));
      // Whole numbers below 2^24, so this is exact too.
      if constexpr (kZeros) dot = fma(load(group.zeros + at), minus_sum, dot);
      float* sum = sums + r * kPanelWidth + at;
      store(fma(dot, load(group.scales + at) * input_scale, load(sum)), sum);
    }
  }
}

// Adds one block to kRows by kVectors of sums, starting from `channel`.
template <Code kCode, bool kZeros, size_t kRows, size_t kVectors>
[[gnu::always_inline]] inline void add_tile(const std::byte* block, const GroupScales& group,
                                            const ActivationBlock* x, size_t channel, float* sums,
                                            Prefetcher& prefetcher) {
  using Step = Dot<kCode>;
  constexpr bool kStreams = kVectors * kLanes == kPanelWidth;
  constexpr size_t kSteps = kStreams && !Step::kNibbles ? 1 : 2;
  constexpr size_t kParts = Step::kLength / kStepLength / kSteps;
  constexpr size_t kPartBytes = Step::kBlockBytes / kParts;
  Words dots[kRows][kVectors];
  begin_dots<kCode, kZeros>(dots, x);
  const auto take_part = [&](size_t part) __attribute__((always_inline)) {
    constexpr size_t kBytesRead = kPartBytes * kVectors * kLanes / kPanelWidth;
    kStreams || kBytesRead <= kCacheLine ? prefetcher.keep_up<kBytesRead>()
                                         : prefetcher.keep_up_sparingly<kBytesRead>();
    take_steps<kCode, kSteps>(block + part * kPartBytes + channel * kStepLength, x,
                              kSteps * part * kStepLength, dots);
  };
  // A tile as wide as the panel reads from memory. Unrolled, each of its loads would advance by a
  // whole block, which misleads the processor's own prefetcher and costs a sixth of the bandwidth.
  if constexpr (kStreams) {
#pragma GCC unroll 1
    for (size_t part = 0; part < kParts; ++part) take_part(part);
  } else {
#pragma GCC unroll 4
    for (size_t part = 0; part < kParts; ++part) take_part(part);
  }
  add_dots<kCode, kZeros>(dots, group, x, channel, sums);
}

// Adds one block to `rows` rows of sums: in tiles of kRows, and then one of what is left.
template <Code kCode, bool kZeros, size_t kSums, size_t kRows>
[[gnu::always_inline]] inline void add_block(const std::byte* block, const GroupScales& group,
                                             const ActivationBlock* x, size_t rows, float* sums,
                                             Prefetcher& prefetcher) {
  constexpr size_t kVectors = tile_vectors(kRows, kSums);
  for (; rows >= kRows; rows -= kRows, x += kRows, sums += kRows * kPanelWidth) {
#pragma GCC unroll 1
    for (size_t channel = 0; channel < kPanelWidth; channel += kVectors * kLanes) {
      add_tile<kCode, kZeros, kRows, kVectors>(block, group, x, channel, sums, prefetcher);
    }
  }
  if constexpr (kRows > 1) {
    if (rows > 0)
      add_block<kCode, kZeros, kSums, kRows - 1>(block, group, x, rows, sums, prefetcher);
  }
}

// The sums start again with every block, so they live in memory whatever the order of the loops.
// With blocks outermost, the weights and the inputs are each one stream, read once.
template <Code kCode, bool kZeros, size_t kSums, size_t kRows>
[[gnu::noinline]] void multiply_blocks(const QuantGemmArgs& args) {
  using Step = Dot<kCode>;
  const QuantGemmArgs p = args;  // A copy, which the stores below cannot alias.
  const std::byte* const end = p.panel + p.panel_bytes;
  Prefetcher prefetcher(p.panel, (p.rows + kRows - 1) / kRows);
  const size_t lead = (p.rows > kRows ? 4 : 2) * kStreamBytes;
  GroupScales group;
  __builtin_memset(p.sums, 0, p.rows * kPanelWidth * sizeof(float));

  const std::byte* w = p.panel;
  for (size_t block = 0, left_in_group = 0; block < p.blocks; ++block, --left_in_group) {
    const uintptr_t ahead = ahead_of(w, lead, end, p.prefetch_next);
    size_t header = 0;
    if (left_in_group == 0) {
      const std::byte* codes = read_group<kCode, kZeros>(w, p.format.scale_type, group);
      for (; w < codes; w += kCacheLine, header += kCacheLine) prefetch(ahead + header);
      left_in_group = p.blocks_per_group;
    }
    prefetcher.restart(ahead + header);
    add_block<kCode, kZeros, kSums, kRows>(w, group, p.x + block * p.x_stride, p.rows, p.sums,
                                           prefetcher);
    w += Step::kBlockBytes;
  }
}

template <Code kCode, bool kZeros>
void multiply_with_vectors(const QuantGemmArgs& args) {
  constexpr size_t kSums = Dot<kCode>::kTileSums;
  constexpr size_t kRows = kMaxTileRows * kSums / kAccumulators;
  // The scaling of a small tile overlaps the matmuls of the next. With AVX-512's dot product
  // that gains a fifth, once there are too many rows to take the weights in one pass.
  if constexpr (kLanes == 16) {
    if (args.rows > kRows) return multiply_blocks<kCode, kZeros, 8, 4>(args);
  }
  multiply_blocks<kCode, kZeros, kSums, kRows>(args);
}

template <Code kCode, bool kZeros>
void multiply_codes(const QuantGemmArgs& args) {
  constexpr size_t kMaxRowsAtOnce = 48;  // Their sums stay in L1 beside a block of weights.
  size_t done = 0;
  const auto take_rows = [&](size_t count) {
    QuantGemmArgs part = args;
    part.x += done;
    part.sums += done * kPanelWidth;
    part.rows = count;
    done += count;
    if (done < args.rows) part.prefetch_next = args.panel;
    return part;
  };
#if defined(ISOLINE_HAS_AMX)
  if constexpr (amx::takes(kCode)) {
    const size_t rows = args.rows / amx::kRows * amx::kRows;
    if (rows >= amx::kFewestRows) amx::multiply<kCode, kZeros>(take_rows(rows));
  }
#endif
  while (done < args.rows) {
    multiply_with_vectors<kCode, kZeros>(take_rows(smaller(kMaxRowsAtOnce, args.rows - done)));
  }
}

// Calls use<code, has_zeros>().
template <typename Use>
void with_format(IntegerFormat format, const Use& use) {
  const auto with_code = [&]<Code kCode>() {
    format.has_zeros ? use.template operator()<kCode, true>()
                     : use.template operator()<kCode, false>();
  };
  if (format.code == Code::kE2m1) return use.template operator()<Code::kE2m1, false>();
  if (format.code == Code::kUint4) return with_code.template operator()<Code::kUint4>();
  with_code.template operator()<Code::kUint8>();
}

inline void quant_gemm(const QuantGemmArgs& args) {
  with_format(args.format, [&]<Code kCode, bool kZeros>() { multiply_codes<kCode, kZeros>(args); });
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
