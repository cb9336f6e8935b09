#pragma once

// AMX's registers and products, after Intel's pseudo-code. It aborts where that faults.

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace isoline::test::simulated {

struct Tile {
  size_t rows = 0;
  size_t row_bytes = 0;
  std::array<std::array<int8_t, 64>, 16> data{};
};

inline thread_local std::array<Tile, 8> tiles;

inline Tile& configured(size_t index) {
  if (tiles.at(index).rows == 0) std::abort();
  return tiles[index];
}

inline void configure_tiles(const void* shapes) {
  const auto* bytes = static_cast<const uint8_t*>(shapes);
  if (bytes[0] != 1) std::abort();
  for (size_t i = 0; i < tiles.size(); ++i) tiles[i] = {bytes[48 + i], bytes[16 + 2 * i]};
}

inline void load_tile(size_t index, const void* from, size_t stride) {
  Tile& tile = configured(index);
  for (size_t row = 0; row < tile.rows; ++row) {
    std::memcpy(&tile.data.at(row), static_cast<const char*>(from) + row * stride, tile.row_bytes);
  }
}

inline void store_tile(size_t index, void* to, size_t stride) {
  const Tile& tile = configured(index);
  for (size_t row = 0; row < tile.rows; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, &tile.data.at(row), tile.row_bytes);
  }
}

// Adds dot(a's row, b, the column's first byte) to each sum.
template <typename Sum, typename Dot>
void add_dots(size_t sums_index, size_t a_index, size_t b_index, const Dot& dot) {
  Tile& sums = configured(sums_index);
  const Tile& a = configured(a_index);
  const Tile& b = configured(b_index);
  if (sums.rows != a.rows || sums.row_bytes != b.row_bytes || a.row_bytes != 4 * b.rows) {
    std::abort();
  }
  for (size_t row = 0; row < sums.rows; ++row) {
    for (size_t at = 0; at < sums.row_bytes; at += 4) {
      Sum sum = 0;
      std::memcpy(&sum, &sums.data[row][at], sizeof sum);
      sum += dot(a.data[row].data(), b, at);
      std::memcpy(&sums.data[row][at], &sum, sizeof sum);
    }
  }
}

// The bytes of `b` are of the type Weight.
template <typename Weight>
void multiply_tiles(size_t sums_index, size_t a_index, size_t b_index) {
  add_dots<int32_t>(sums_index, a_index, b_index, [](const int8_t* a, const Tile& b, size_t at) {
    int32_t dot = 0;
    for (size_t k = 0; k < 4 * b.rows; ++k)
      dot += a[k] * static_cast<Weight>(b.data[k / 4][at + k % 4]);
    return dot;
  });
}

// It leaves the flushing of denormals to the thread's mode.
inline void multiply_bf16_tiles(size_t sums_index, size_t a_index, size_t b_index) {
  add_dots<float>(sums_index, a_index, b_index, [](const int8_t* a, const Tile& b, size_t at) {
    float even = 0;
    float odd = 0;
    for (size_t pair = 0; pair < b.rows; ++pair) {
      uint32_t x = 0;
      uint32_t w = 0;
      std::memcpy(&x, a + 4 * pair, sizeof x);
      std::memcpy(&w, &b.data[pair][at], sizeof w);
      even = std::fma(std::bit_cast<float>(x << 16U), std::bit_cast<float>(w << 16U), even);
      odd = std::fma(std::bit_cast<float>(x >> 16U << 16U), std::bit_cast<float>(w >> 16U << 16U),
                     odd);
    }
    return even + odd;
  });
}

}  // namespace isoline::test::simulated

#define _tile_loadconfig test::simulated::configure_tiles
#define _tile_release() (test::simulated::tiles = {})
#define _tile_loadd test::simulated::load_tile
#define _tile_stored test::simulated::store_tile
#define _tile_zero(index) (test::simulated::configured(index).data = {})
#define _tile_dpbf16ps test::simulated::multiply_bf16_tiles
#define _tile_dpbssd test::simulated::multiply_tiles<int8_t>
#define _tile_dpbsud test::simulated::multiply_tiles<uint8_t>
