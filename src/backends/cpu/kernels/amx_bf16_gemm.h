#pragma once

#include "backends/cpu/kernels/amx_registers.h"
#include "backends/cpu/kernels/prefetch.h"

// BF16 matmuls on Intel's matrix unit, which has an order of its own for each 32 products. Any
// number of rows goes through it, since a row's bits must not depend on the batch.
namespace isoline::backends::cpu::ISOLINE_ISA::amx {

inline constexpr size_t kPairBytes = 2 * kPanelWidth * sizeof(Bf16);
static_assert(kNativeDepth * sizeof(Bf16) == kRowBytes);

// Registers 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights. Up to 16 rows take the whole
// width of a panel, and so read it front to back. Up to 32 take half of it.
template <bool kIsTall>
struct Bf16Tile {
  static constexpr size_t kChannels = kIsTall ? kPanelWidth / 2 : kPanelWidth;

  static Shapes shapes_for(size_t rows) {
    const auto top = static_cast<uint8_t>(kIsTall ? kRows : rows);
    const auto bottom = static_cast<uint8_t>(kIsTall ? rows - kRows : rows);
    return {.palette = {1},
            .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
            .rows = {top, top, bottom, bottom, top, bottom, kRows, kRows}};
  }

  [[gnu::always_inline]] void begin(bool accumulate) const {
    if (accumulate) {
      _tile_loadd(0, sums, stride * sizeof(float));
      _tile_loadd(1, sums + kLanes, stride * sizeof(float));
      _tile_loadd(2, second_half(), stride * sizeof(float));
      _tile_loadd(3, second_half() + kLanes, stride * sizeof(float));
    } else {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }
  }

  [[gnu::always_inline]] static void add(const std::byte* x, size_t x_stride, const std::byte* w) {
    _tile_loadd(4, x, x_stride);
    _tile_loadd(6, w, kPairBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, w + kRowBytes, kPairBytes);
    _tile_dpbf16ps(1, 4, 7);
    if constexpr (kIsTall) {
      _tile_loadd(5, x + kRows * x_stride, x_stride);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    } else {
      _tile_loadd(6, w + 2 * kRowBytes, kPairBytes);
      _tile_dpbf16ps(2, 4, 6);
      _tile_loadd(7, w + 3 * kRowBytes, kPairBytes);
      _tile_dpbf16ps(3, 4, 7);
    }
  }

  [[gnu::always_inline]] void end() const {
    _tile_stored(0, sums, stride * sizeof(float));
    _tile_stored(1, sums + kLanes, stride * sizeof(float));
    _tile_stored(2, second_half(), stride * sizeof(float));
    _tile_stored(3, second_half() + kLanes, stride * sizeof(float));
  }

  float* second_half() const { return sums + (kIsTall ? kRows * stride : 2 * kLanes); }

  float* sums;
  size_t stride;  // In floats.
};

// The last, partial step of one operand. What follows it in memory may be a NaN, so it is copied
// and padded with zeros.
template <size_t kBytes>
struct PaddedTail {
  void copy(const std::byte* from, size_t stride, size_t rows, size_t row_bytes, size_t to_stride) {
    __builtin_memset(bytes, 0, kBytes);
    for (size_t row = 0; row < rows; ++row)
      __builtin_memcpy(bytes + row * to_stride, from + row * stride, row_bytes);
  }

  alignas(kCacheLine) std::byte bytes[kBytes];
};

// For `count` tiles of `height` rows each, from row `first` on.
template <bool kIsTall>
[[gnu::noinline]] void multiply_bf16_tiles(const GemmArgs& args, size_t first, size_t height,
                                           size_t count, size_t prefetch_bytes) {
  using Tile = Bf16Tile<kIsTall>;
  const GemmArgs p = args;
  const size_t steps = p.depth / kNativeDepth;
  const size_t left = p.depth % kNativeDepth;
  const size_t calls = count * (kPanelWidth / Tile::kChannels) * steps;
  SpreadPrefetcher prefetcher(p.prefetch_next, prefetch_bytes, calls == 0 ? 1 : calls);
  PaddedTail<kRows * kPairBytes> last_weights;
  PaddedTail<2 * kRows * kRowBytes> last_inputs;
  if (left > 0)
    last_weights.copy(p.panel + steps * kRows * kPairBytes, 0, 1, left / 2 * kPairBytes, 0);

  const Registers registers(Tile::shapes_for(height));
  for (size_t row = first; row < first + count * height; row += height) {
    const std::byte* x = p.x + row * p.x_stride;
    if (left > 0)
      last_inputs.copy(x + steps * kRowBytes, p.x_stride, height, left * sizeof(Bf16), kRowBytes);
    for (size_t channel = 0; channel < kPanelWidth; channel += Tile::kChannels) {
      const size_t offset = channel * 2 * sizeof(Bf16);
      const Tile tile{p.sums + row * p.sums_stride + channel, p.sums_stride};
      expose(&last_weights, &last_inputs);
      tile.begin(p.accumulate);
      for (size_t step = 0; step < steps; ++step) {
        prefetcher.keep_up();
        Tile::add(x + step * kRowBytes, p.x_stride, p.panel + step * kRows * kPairBytes + offset);
      }
      if (left > 0) Tile::add(last_inputs.bytes, kRowBytes, last_weights.bytes + offset);
      tile.end();
    }
  }
}

// The upcoming weights take `prefetch_bytes`.
inline void multiply_bf16(const GemmArgs& args, size_t prefetch_bytes) {
  const size_t whole = args.rows / (2 * kRows);
  const size_t rest = args.rows % (2 * kRows);
  if (whole > 0) multiply_bf16_tiles<true>(args, 0, 2 * kRows, whole, prefetch_bytes);
  if (rest == 0) return;
  (rest > kRows ? multiply_bf16_tiles<true>
                : multiply_bf16_tiles<false>)(args, args.rows - rest, rest, 1,
                                              whole > 0 ? kCacheLine : prefetch_bytes);
}

// Multiplies in registers, and returns how many operations that was.
inline size_t repeat_bf16_matmuls(size_t rounds) {
  const Registers registers(kWholeShapes);
  for (size_t round = 0; round < rounds; ++round) {
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(1, 4, 7);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  return rounds * 4 * kRows * kLanes * kNativeDepth * 2;
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA::amx
