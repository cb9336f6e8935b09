#pragma once

#include "backends/cpu/kernels/vec.h"

namespace isoline::backends::cpu::ISOLINE_ISA {

inline constexpr size_t kMaxTileRows = 6;
inline constexpr size_t kCacheLine = 64;

// How far ahead of its use a stream is best prefetched. A whole panel ahead is up to 30% slower.
inline constexpr size_t kStreamBytes = 2048;

// Into L2.
inline void prefetch(uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a hint, never dereferenced.
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Pulls in what comes next at the pace at which the product moves through its own weights, so that
// memory is busy all the while, however many tiles there are.
struct Prefetcher {
  uintptr_t address;  // In 256ths of a byte.
  uintptr_t advance;

  void next_line() {
    prefetch(address >> 8U);
    address += advance;
  }
};

// What one pass of the inner loop multiplies: a vector of weights and a broadcast activation.
template <typename Weight, typename Input>
struct Operands {
  static constexpr size_t kInterleave = 1;
  static constexpr size_t kPasses = 1;
  static Floats weights(const Weight* w, size_t /*pass*/) { return load(w); }
  static Floats input(const float* x, size_t /*pass*/) { return splat(*x); }
  static Floats accumulate(Floats w, Floats x, Floats sum) { return fma(w, x, sum); }
};

template <>
struct Operands<Bf16, float> : Operands<float, float> {
  static constexpr size_t kInterleave = 2;
  static constexpr size_t kPasses = 2;
  static Floats weights(const Bf16* w, size_t pass) {
    const auto pairs = load_raw<Words>(w);
    return floats_of(pass == 0 ? pairs & 0xFFFF'0000U : pairs << 16U);
  }
  static Floats input(const float* x, size_t pass) { return splat(x[1 - pass]); }
};

#if defined(ISOLINE_HAS_BF16_DOT)
template <>
struct Operands<Bf16, Bf16> {
  static constexpr size_t kInterleave = 2;
  static constexpr size_t kPasses = 1;
  static Floats weights(const Bf16* w, size_t /*pass*/) { return load_raw<Floats>(w); }
  static Floats input(const Bf16* x, size_t /*pass*/) { return splat(load_raw<float>(x)); }
  static Floats accumulate(Floats w, Floats x, Floats sum) { return dot_pairs(w, x, sum); }
};
#endif

// Computes kRows by kVectors of sums in registers, starting from `row` and `channel`.
template <typename Weight, typename Input, size_t kRows, size_t kVectors>
[[gnu::noinline]] void multiply_tile(const Product& product, size_t row, size_t channel,
                                     Prefetcher& shared_prefetcher) {
  using Step = Operands<Weight, Input>;
  constexpr size_t kVectorStride = kLanes * Step::kInterleave;
  constexpr size_t kLines =
      (kVectors * kVectorStride * sizeof(Weight) + kCacheLine - 1) / kCacheLine;
  const auto* w = reinterpret_cast<const Weight*>(product.panel) + channel * Step::kInterleave;
  const size_t sums_stride = product.sums_stride;
  float* const out = product.sums + row * sums_stride + channel;
  Prefetcher prefetcher = shared_prefetcher;

  const Input* x[kRows];
  Floats sums[kRows][kVectors];
#pragma GCC unroll 8
  for (size_t r = 0; r < kRows; ++r) {
    x[r] = reinterpret_cast<const Input*>(product.x + (row + r) * product.x_stride);
#pragma GCC unroll 16
    for (size_t v = 0; v < kVectors; ++v) {
      sums[r][v] = product.accumulate ? load(out + r * sums_stride + v * kLanes) : Floats{};
    }
  }

  for (size_t k = 0; k < product.depth; k += Step::kInterleave) {
#pragma GCC unroll 8
    for (size_t line = 0; line < kLines; ++line) prefetcher.next_line();
#pragma GCC unroll 2
    for (size_t pass = 0; pass < Step::kPasses; ++pass) {
      Floats weights[kVectors];
#pragma GCC unroll 16
      for (size_t v = 0; v < kVectors; ++v) weights[v] = Step::weights(w + v * kVectorStride, pass);
#pragma GCC unroll 8
      for (size_t r = 0; r < kRows; ++r) {
        const Floats input = Step::input(x[r] + k, pass);
#pragma GCC unroll 16
        for (size_t v = 0; v < kVectors; ++v) {
          sums[r][v] = Step::accumulate(weights[v], input, sums[r][v]);
        }
      }
    }
    w += kPanelWidth * Step::kInterleave;
  }

#pragma GCC unroll 8
  for (size_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 16
    for (size_t v = 0; v < kVectors; ++v) {
      __builtin_memcpy(out + r * sums_stride + v * kLanes, &sums[r][v], sizeof(Floats));
    }
  }
  shared_prefetcher = prefetcher;
}

// The widest power of two that divides the panel and leaves the sums in registers.
constexpr size_t tile_vectors(size_t rows) {
  size_t vectors = kPanelWidth / kLanes;
  while (vectors * rows > kAccumulators || vectors > 8) vectors /= 2;
  return vectors;
}

template <typename Weight, typename Input, size_t kRows = kMaxTileRows>
void multiply_rows(const Product& product, size_t row, size_t rows, Prefetcher& prefetcher) {
  if constexpr (kRows > 1) {
    if (rows < kRows) {
      return multiply_rows<Weight, Input, kRows - 1>(product, row, rows, prefetcher);
    }
  }
  constexpr size_t kVectors = tile_vectors(kRows);
  for (size_t channel = 0; channel < kPanelWidth; channel += kVectors * kLanes) {
    multiply_tile<Weight, Input, kRows, kVectors>(product, row, channel, prefetcher);
  }
}

template <typename Weight, typename Input>
void multiply_tiles(const Product& product) {
  const size_t tiles = (product.rows + kMaxTileRows - 1) / kMaxTileRows;
  Prefetcher prefetcher{reinterpret_cast<uintptr_t>(product.upcoming) << 8U,
                        (kCacheLine << 8U) / tiles};
  // Tiles of even height: 16 rows are 5 + 5 + 6, where 6 + 6 + 4 would end on a weak one.
  for (size_t tile = 0, row = 0; tile < tiles; ++tile) {
    const size_t rows = (product.rows - row) / (tiles - tile);
    multiply_rows<Weight, Input>(product, row, rows, prefetcher);
    row += rows;
  }
}

// One tile across the whole panel reads it once, front to back, as fast as memory allows. It then
// prefetches just ahead of itself, and turns to the upcoming panel only for its last stretch. A
// panel as short as a cache block gains nothing by that.
template <typename Weight, typename Input>
void multiply_as(const Product& product) {
  constexpr size_t kStepBytes = kPanelWidth * sizeof(Weight);
  constexpr size_t kLastStretch = kStreamBytes / kStepBytes;
  const bool streams =
      product.rows <= kMaxTileRows && tile_vectors(product.rows) * kLanes == kPanelWidth;
  if (!streams || product.depth <= 8 * kLastStretch) return multiply_tiles<Weight, Input>(product);

  Product part = product;
  part.depth -= kLastStretch;
  part.upcoming = product.panel + kStreamBytes;
  multiply_tiles<Weight, Input>(part);
  part.x += part.depth * sizeof(Input);
  part.panel += part.depth * kStepBytes;
  part.depth = kLastStretch;
  part.accumulate = true;
  part.upcoming = product.upcoming;
  multiply_tiles<Weight, Input>(part);
}

inline void multiply(const Product& product) {
#if defined(ISOLINE_HAS_BF16_DOT)
  if (product.x_encoding == Encoding::kBf16) return multiply_as<Bf16, Bf16>(product);
#endif
  switch (product.panel_type) {
    case DType::kBf16: return multiply_as<Bf16, float>(product);
    case DType::kF16: return multiply_as<F16, float>(product);
    case DType::kF32: return multiply_as<float, float>(product);
  }
}

inline void finish(const Epilogue& epilogue) {
  const Epilogue e = epilogue;  // A copy, which the stores below cannot alias.
  for (size_t row = 0; row < e.rows; ++row) {
    const Destination out{e.out.data + row * e.out_stride, e.out.encoding};
    for (size_t i = 0; i < kPanelWidth; i += kLanes) {
      const auto biased = [&](const float* sums, const float* bias) {
        const Floats sum = load(sums + row * kPanelWidth + i);
        return bias != nullptr ? sum + load(bias + i) : sum;
      };
      Floats y = biased(e.sums, e.bias);
      if (e.gate != nullptr) y *= silu(biased(e.gate, e.gate_bias));
      if (e.residual != nullptr) y += load(e.residual + row * e.residual_stride + i);
      store(y, out, i, kLanes);
    }
  }
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
