#pragma once

#include "backends/cpu/kernels/amx_registers.h"
#include "backends/cpu/kernels/group_scales.h"
#include "backends/cpu/kernels/prefetch.h"

// A super-block on Intel's matrix unit. A tile's sums, 32 rows by 32 channels, stay there for the
// whole of it, while the vector unit scales those of the tile before.
namespace isoline::backends::cpu::ISOLINE_ISA::amx {

class SuperBlockTiles {
 public:
  // The unit takes two blocks at a time.
  static bool takes(size_t rows, size_t blocks) { return rows >= kRows && blocks % 2 == 0; }
  // How often `add` calls its prefetcher.
  static size_t parts(size_t rows) { return kParts * tiles(rows); }

  SuperBlockTiles(const ActivationSuperBlock* x, size_t rows, float* sums)
      : x_(x), rows_(rows), sums_(sums) {}

  // The weights are unsigned bytes, laid out as in a panel.
  [[gnu::noinline]] void add(const std::byte* weights, size_t blocks, const GroupScales& group,
                             SpreadPrefetcher prefetcher) const {
    Words dots[kParts][kRows];
    forget_loads();  // GCC's intrinsics do not say that they read memory.
    for (size_t tile = 0; tile < tiles(rows_); ++tile) {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
      for (size_t part = 0; part < kParts; ++part) {
        if (2 * part < blocks) multiply(tile, part * kRowBytes, weights);
        prefetcher.keep_up();
        if (tile > 0) scale(tile - 1, part, dots[part], group);
      }
      _tile_stored(0, dots[0], sizeof(Words));
      _tile_stored(1, dots[1], sizeof(Words));
      _tile_stored(2, dots[2], sizeof(Words));
      _tile_stored(3, dots[3], sizeof(Words));
    }
    for (size_t part = 0; part < kParts; ++part) scale(tiles(rows_) - 1, part, dots[part], group);
  }

 private:
  // Both the registers of sums and the pairs of blocks.
  static constexpr size_t kParts = 4;
  static_assert(2 * kParts == kMaxBlocksPerScale);

  static size_t tiles(size_t rows) { return (rows + 2 * kRows - 1) / (2 * kRows) * 2; }
  static size_t row_of(size_t tile, size_t half) { return (tile / 2 * 2 + half) * kRows; }
  static size_t channel_of(size_t tile, size_t half) { return (tile % 2 * 2 + half) * kLanes; }
  // A register that would pass the last row ends there, and so repeats some.
  size_t loaded_row_of(size_t tile, size_t half) const {
    return smaller(row_of(tile, half), rows_ - kRows);
  }

  [[gnu::always_inline]] void multiply(size_t tile, size_t place, const std::byte* weights) const {
    constexpr size_t kStepBytes = kPanelWidth * kStepLength;
    weights += place * kPanelWidth;
    _tile_loadd(4, x_[loaded_row_of(tile, 0)].codes + place, sizeof(ActivationSuperBlock));
    _tile_loadd(6, weights + channel_of(tile, 0) * kStepLength, kStepBytes);
    _tile_loadd(7, weights + channel_of(tile, 1) * kStepLength, kStepBytes);
    _tile_loadd(5, x_[loaded_row_of(tile, 1)].codes + place, sizeof(ActivationSuperBlock));
    multiply_two_by_two();
  }

  [[gnu::always_inline]] void scale(size_t tile, size_t part, const Words (&dots)[kRows],
                                    const GroupScales& group) const {
    const size_t loaded = loaded_row_of(tile, part / 2);
    const size_t channel = channel_of(tile, part % 2);
#pragma GCC unroll 4
    for (size_t row = row_of(tile, part / 2); row < loaded + kRows; ++row) {
      float* sum = sums_ + row * kPanelWidth + channel;
      store(add_dot<Zero::kStored>(dots[row - loaded], group, channel, InputScales(x_[row]),
                                   load(sum)),
            sum);
    }
  }

  const ActivationSuperBlock* x_;
  size_t rows_;
  float* sums_;
};

}  // namespace isoline::backends::cpu::ISOLINE_ISA::amx
