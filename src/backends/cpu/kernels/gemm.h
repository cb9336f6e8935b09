#pragma once

#include "backends/cpu/kernels/float8.h"
#include "backends/cpu/kernels/prefetch.h"
#if defined(ISOLINE_HAS_AMX_BF16)
#include "backends/cpu/kernels/amx_bf16_gemm.h"
#endif

namespace isoline::backends::cpu::ISOLINE_ISA {

// What one pass of the inner loop multiplies: a vector of weights and a broadcast activation.
template <typename Weight, typename Input>
struct Operands {
  static constexpr size_t kInterleave = 1;
  static constexpr size_t kPasses = 1;
  static Floats weights(const Weight* w, size_t v, size_t /*pass*/) { return load(w + v * kLanes); }
  static Floats input(const float* x, size_t /*pass*/) { return splat(*x); }
  static Floats accumulate(Floats w, Floats x, Floats sum) { return fma(w, x, sum); }
};

template <>
struct Operands<Bf16, float> : Operands<float, float> {
  static constexpr size_t kInterleave = 2;
  static constexpr size_t kPasses = 2;
  static Floats weights(const Bf16* w, size_t v, size_t pass) {
    const auto pairs = load_raw<Words>(w + 2 * v * kLanes);
    return floats_of(pass == 0 ? pairs & 0xFFFF'0000U : pairs << 16U);
  }
  static Floats input(const float* x, size_t pass) { return splat(x[1 - pass]); }
};

template <Float8 Weight>
struct Operands<Weight, float> : Operands<Bf16, float> {
  static Floats weights(const F16* staged, size_t v, size_t pass) {
    return load(staged + (v / 2 * 4 + pass * 2 + v % 2) * kLanes);
  }
};

#if defined(ISOLINE_HAS_BF16_DOT)
template <>
struct Operands<Bf16, Bf16> {
  static constexpr size_t kInterleave = 2;
  static constexpr size_t kPasses = 1;
  static Floats weights(const Bf16* w, size_t v, size_t /*pass*/) {
    return load_raw<Floats>(w + 2 * v * kLanes);
  }
  static Floats input(const Bf16* x, size_t /*pass*/) { return splat(load_raw<float>(x)); }
  static Floats accumulate(Floats w, Floats x, Floats sum) { return dot_pairs(w, x, sum); }
};

template <Float8 Weight>
struct Operands<Weight, Bf16> : Operands<Bf16, Bf16> {
  [[gnu::always_inline]] static Floats weights(const Weight* w, size_t v, size_t /*pass*/) {
    return floats_of(decode_to_bf16(w, v));
  }
};
#endif

// Where a step's weights are to be read from. FP8 for floats goes through `staged`, since float16
// is widened twice as fast from memory as from half a register.
template <typename Input, typename Weight, size_t kCount>
[[gnu::always_inline]] inline auto stage(const Weight* w, [[maybe_unused]] F16 (&staged)[kCount]) {
  if constexpr (Float8<Weight> && std::is_same_v<Input, float>) {
#pragma GCC unroll 8
    for (size_t i = 0; i < kCount / (2 * kLanes); ++i) {
      const Shorts halves = as_float16(w + i / 2 * sizeof(Shorts), i % 2 == 0);
      __builtin_memcpy(staged + i * 2 * kLanes, &halves, sizeof halves);
    }
    asm("" : "+m"(staged));
    return static_cast<const F16*>(staged);
  } else {
    return w;
  }
}

// Where a tile's operands start, and its sums.
template <typename Weight, typename Input>
struct Corner {
  const Weight* w;
  const std::byte* x;
  float* sums;

  Corner(const GemmArgs& args, size_t row, size_t k)
      : w(reinterpret_cast<const Weight*>(args.panel) + k * kPanelWidth),
        x(args.x + row * args.x_stride + k * sizeof(Input)),
        sums(args.sums + row * args.sums_stride) {}

  Corner at(size_t channel) const {
    Corner moved = *this;
    moved.w += channel * Operands<Weight, Input>::kInterleave;
    moved.sums += channel;
    return moved;
  }
};

// Computes kRows by kVectors of sums in registers, over `depth` elements.
template <size_t kRows, size_t kVectors, typename Weight, typename Input, typename Lookahead>
[[gnu::always_inline]] inline void compute_tile(const GemmArgs& args, Corner<Weight, Input> corner,
                                                size_t depth, bool accumulate,
                                                Lookahead& prefetcher) {
  using Step = Operands<Weight, Input>;
  const Weight* w = corner.w;
  const size_t sums_stride = args.sums_stride;

  const Input* x[kRows];
  each<kRows>(
      [&](size_t r) { x[r] = reinterpret_cast<const Input*>(corner.x + r * args.x_stride); });
  Floats sums[kRows][kVectors];
  const auto for_each_sum = [&](const auto& use) __attribute__((always_inline)) {
    float* row = corner.sums;
#pragma GCC unroll 8
    for (size_t r = 0; r < kRows; ++r, row += sums_stride) {
      // Otherwise the compiler keeps every address on the stack, from the loads to the stores.
      asm volatile("" : "+r"(row));
#pragma GCC unroll 16
      for (size_t v = 0; v < kVectors; ++v) use(sums[r][v], row + v * kLanes);
    }
  };
  if (accumulate) {
    for_each_sum([](Floats& sum, const float* stored) { sum = load(stored); });
  } else {
    for_each_sum([](Floats& sum, const float* /*stored*/) { sum = Floats{}; });
  }

  for (size_t k = 0; k < depth; k += Step::kInterleave) {
    constexpr size_t kBytesRead = kVectors * kLanes * Step::kInterleave * sizeof(Weight);
    if constexpr (kRows >= 5 && kBytesRead > kCacheLine) {
      prefetcher.template keep_up_sparingly<kBytesRead>();
    } else {
      prefetcher.template keep_up<kBytesRead>();
    }
    alignas(Shorts) F16 staged[2 * kVectors * kLanes];
    const auto* weights = stage<Input>(w, staged);
#pragma GCC unroll 2
    for (size_t pass = 0; pass < Step::kPasses; ++pass) {
#pragma GCC unroll 32
      for (size_t i = 0; i < kRows * kVectors; ++i) {
        const auto [r, v] = place_in_tile<kRows, kVectors>(i);
        sums[r][v] = Step::accumulate(Step::weights(weights, v, pass), Step::input(x[r] + k, pass),
                                      sums[r][v]);
      }
    }
    w += kPanelWidth * Step::kInterleave;
  }
  for_each_sum([](Floats sum, float* stored) { __builtin_memcpy(stored, &sum, sizeof sum); });
}

// Computes `count` tiles' worth of rows, from `first` on.
template <typename Weight, typename Input, size_t kRows, typename Lookahead>
[[gnu::noinline]] void multiply_tiles_of(const GemmArgs& args, size_t first, size_t count,
                                         Lookahead& shared_prefetcher) {
  constexpr size_t kVectors = tile_vectors(kRows);
  Lookahead prefetcher = shared_prefetcher;
  for (size_t row = first; row < first + count * kRows; row += kRows) {
    if (args.epilogue != nullptr) prefetch_rows(*args.epilogue, row, kRows);
    const Corner<Weight, Input> corner(args, row, 0);
#pragma GCC unroll 1
    for (size_t channel = 0; channel < kPanelWidth; channel += kVectors * kLanes) {
      compute_tile<kRows, kVectors>(args, corner.at(channel), args.depth, args.accumulate,
                                    prefetcher);
    }
  }
  shared_prefetcher = prefetcher;
}

template <typename Weight, typename Input, size_t kRows = kMaxTileRows, typename Lookahead>
void multiply_rows(const GemmArgs& args, size_t first, size_t height, size_t count,
                   Lookahead& prefetcher) {
  if constexpr (kRows > 1) {
    if (height < kRows) {
      return multiply_rows<Weight, Input, kRows - 1>(args, first, height, count, prefetcher);
    }
  }
  multiply_tiles_of<Weight, Input, kRows>(args, first, count, prefetcher);
}

template <typename Input>
inline constexpr bool kIsNative = !kIsPortable && std::is_same_v<Input, Bf16>;

// The upcoming weights are stored as `Prefetched`.
template <typename Weight, typename Input, typename Prefetched = Weight>
void multiply_tiles(const GemmArgs& args) {
  const size_t tiles = (args.rows + kMaxTileRows - 1) / kMaxTileRows;
  Prefetcher prefetcher(args.prefetch_next, tiles * sizeof(Weight) / sizeof(Prefetched));
  // Tiles of even height: 16 rows are 5 + 5 + 6, where 6 + 6 + 4 would end on a weak one.
  const size_t height = args.rows / tiles;
  const size_t taller = args.rows % tiles;
  multiply_rows<Weight, Input>(args, 0, height, tiles - taller, prefetcher);
  if (taller == 0) return;
  multiply_rows<Weight, Input>(args, (tiles - taller) * height, height + 1, taller, prefetcher);
}

#if defined(ISOLINE_HAS_AMX_BF16)
template <typename Weight, typename Input, typename Prefetched = Weight>
  requires kIsNative<Input>
void multiply_tiles(const GemmArgs& args) {
  static_assert(std::is_same_v<Weight, Bf16>);
  amx::multiply_bf16(args, args.depth * kPanelWidth * sizeof(Prefetched));
}
#endif

// One tile across the whole panel reads it once, front to back, as fast as memory allows. It then
// prefetches just ahead of itself, and turns to the upcoming panel only for its last stretch. A
// panel as short as a cache block gains nothing by that.
template <typename Weight, typename Input>
void multiply_as(const GemmArgs& args) {
  // Prefetching four streams gains two fifths with two rows, and little with more than four. FP8
  // takes too long to decode to wait for memory.
  if constexpr (kPrefersStreams && !Float8<Weight>) {
    constexpr size_t kMostRows = 4;
    if (args.prefetch_streams != nullptr && args.rows <= kMostRows) {
      RoundRobinPrefetcher prefetcher{*args.prefetch_streams};
      multiply_rows<Weight, Input, kMostRows>(args, 0, args.rows, 1, prefetcher);
      *args.prefetch_streams = prefetcher.prefetch_streams;
      return;
    }
  }
  constexpr size_t kStepBytes = kPanelWidth * sizeof(Weight);
  constexpr size_t kLastStretch = kStreamBytes / kStepBytes;
  const bool streams = args.rows <= kMaxTileRows && tile_vectors(args.rows) * kLanes == kPanelWidth;
  if (kIsNative<Input> || !streams || args.depth <= 8 * kLastStretch)
    return multiply_tiles<Weight, Input>(args);

  GemmArgs part = args;
  part.epilogue = nullptr;
  part.depth -= kLastStretch;
  part.prefetch_next = args.panel + kStreamBytes;
  multiply_tiles<Weight, Input>(part);
  part.x += part.depth * sizeof(Input);
  part.panel += part.depth * kStepBytes;
  part.depth = kLastStretch;
  part.accumulate = true;
  part.prefetch_next = args.prefetch_next;
  multiply_tiles<Weight, Input>(part);
}

// One tile decodes in registers. For more, it pays to decode once, a slice at a time.
template <Float8 Weight, typename Input>
void multiply_float8(const GemmArgs& args) {
  constexpr size_t kSliceDepth = 256;
  constexpr size_t kVectors = kPanelWidth / kLanes;
  if constexpr (!kIsNative<Input>) {
    if (args.rows <= kMaxTileRows) return multiply_as<Weight, Input>(args);
  }

  alignas(kCacheLine) Words slice[kSliceDepth / 2][kVectors];
  GemmArgs part = args;
  part.panel = reinterpret_cast<const std::byte*>(slice);
  const auto* w = reinterpret_cast<const Weight*>(args.panel);
  for (size_t k = 0; k < args.depth; k += kSliceDepth) {
    part.depth = smaller(kSliceDepth, args.depth - k);
    for (size_t pair = 0; pair < part.depth / 2; ++pair, w += 2 * kPanelWidth) {
#pragma GCC unroll 16
      for (size_t v = 0; v < kVectors; v += 2) {
        const Words first = decode_to_bf16(w, v);
        slice[pair][v + 1] = decode_to_bf16(w, v + 1);
        slice[pair][v] = first;
      }
    }
    const bool is_last = k + part.depth == args.depth;
    part.epilogue = is_last ? args.epilogue : nullptr;
    part.prefetch_next = is_last ? args.prefetch_next : reinterpret_cast<const std::byte*>(w);
    multiply_tiles<Bf16, Input, Weight>(part);
    part.x += part.depth * sizeof(Input);
    part.accumulate = true;
  }
}

// Calls use<Weight, Input>() with the types of the matmul's operands.
template <typename Use>
void with_operands(const GemmArgs& args, const Use& use) {
  const auto with_pairs = [&]<typename Input>() {
    if (args.panel_type == DType::kE4m3) return use.template operator()<E4m3, Input>();
    if (args.panel_type == DType::kE5m2) return use.template operator()<E5m2, Input>();
    use.template operator()<Bf16, Input>();
  };
#if defined(ISOLINE_HAS_BF16_DOT)
  if (args.x_encoding == Encoding::kBf16) return with_pairs.template operator()<Bf16>();
#endif
  if (args.panel_type == DType::kF32) return use.template operator()<float, float>();
  if (args.panel_type == DType::kF16) return use.template operator()<F16, float>();
  with_pairs.template operator()<float>();
}

inline void multiply(const GemmArgs& args) {
  with_operands(args, [&]<typename Weight, typename Input>() {
    if constexpr (Float8<Weight>) {
      multiply_float8<Weight, Input>(args);
    } else {
      multiply_as<Weight, Input>(args);
    }
  });
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
