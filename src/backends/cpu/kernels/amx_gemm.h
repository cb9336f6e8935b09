#pragma once

#include "backends/cpu/kernels/amx_registers.h"
#include "backends/cpu/kernels/group_scales.h"
#include "backends/cpu/kernels/prefetch.h"

// Matmuls on Intel's matrix unit, for formats with a scale for each block. It finds a block's exact
// sums for 16 rows and 16 channels at once, and the vector unit scales them as every other set
// does.
namespace isoline::backends::cpu::ISOLINE_ISA::amx {

inline constexpr size_t kFewestRows = 2 * kRows;  // Fewer rows do not repay the unpacking.
inline constexpr size_t kSteps = kMaxQuantBlock / kStepLength;
inline constexpr size_t kVectors = kPanelWidth / kLanes;
inline constexpr size_t kSliceBlocks = 8;  // Unpacked, they stay in L1.

// With shorter blocks, scaling them is nearly all the work.
constexpr bool takes(Code code) { return quant_block_length(code) == kMaxQuantBlock; }

// Registers 0 and 1 hold sums, 2 and 3 inputs, and 4 and 5 weights. The unit does not rename them,
// so consecutive matmuls alternate.
inline constexpr Shapes kBlockShapes{.palette = {1},
                                     .row_bytes = {64, 64, kMaxQuantBlock, kMaxQuantBlock, 64, 64},
                                     .rows = {kRows, kRows, kRows, kRows, kSteps, kSteps}};

// The intrinsics take only literal register numbers, and GCC's do not say that they read memory.
template <size_t kTurn>
[[gnu::always_inline]] inline void start_dots(const ActivationBlock* x, const Words* weights) {
  forget_loads();
  if constexpr (kTurn == 0) {
    _tile_loadd(2, x, sizeof(ActivationBlock));
    _tile_loadd(4, weights, sizeof(Words));
    _tile_zero(0);
    _tile_dpbssd(0, 2, 4);
  } else {
    _tile_loadd(3, x, sizeof(ActivationBlock));
    _tile_loadd(5, weights, sizeof(Words));
    _tile_zero(1);
    _tile_dpbssd(1, 3, 5);
  }
}

// A block of weights as signed bytes, less their zero.
struct UnpackedBlock {
  Words codes[kVectors][kSteps];
  GroupScales group;
};

// A byte less a zero of its own may not fit in a byte. It loses 128, and the rest is made good
// later.
template <Code kCode, Zero kZero>
inline constexpr Zero kOwed =
    kZero == Zero::kStored && kCode != Code::kUint8 ? Zero::kMiddle : kZero;

template <Code kCode, Zero kZero>
[[gnu::always_inline]] inline void unpack(const std::byte* block, const GroupScales& group,
                                          UnpackedBlock& out) {
  using Bytes = uint8_t __attribute__((vector_size(sizeof(Words))));
#pragma GCC unroll 4
  for (size_t v = 0; v < kVectors; ++v) {
    const size_t at = v * kLanes;
    store(load(group.scales + at), out.group.scales + at);
    Words zeros = Words{} + Dot<kCode>::kZero;
    if constexpr (kZero == Zero::kOffset) {
      store(load(group.zeros + at), out.group.zeros + at);
      zeros = Words{};
    } else if constexpr (kOwed<kCode, kZero> == Zero::kStored) {
      store(load(group.zeros + at) - Dot<kCode>::kZero, out.group.zeros + at);
    } else if constexpr (kZero == Zero::kStored) {
      zeros = __builtin_convertvector(load(group.zeros + at), Words);
    }
    const auto zero_bytes = reinterpret_cast<Bytes>(zeros * 0x0101'0101U);
#pragma GCC unroll 8
    for (size_t step = 0; step < kSteps; ++step) {
      const Words codes = Dot<kCode>::weights(block + v * sizeof(Words), 0, step);
      out.codes[v][step] = reinterpret_cast<Words>(reinterpret_cast<Bytes>(codes) - zero_bytes);
    }
  }
}

struct Slice {
  UnpackedBlock blocks[kSliceBlocks];
  size_t first;
  size_t count;
};

template <Zero kOwes>
[[gnu::always_inline]] inline void add_dots(const Words (&dots)[kRows], const ActivationBlock* x,
                                            const GroupScales& group, size_t channel,
                                            Floats (&sums)[kRows]) {
#pragma GCC unroll 16
  for (size_t r = 0; r < kRows; ++r) {
    sums[r] = add_dot<kOwes>(dots[r], group, channel, InputScales(x[r]), sums[r]);
  }
}

// A tile is kRows rows of one vector, whose sums stay in registers for a slice. Three blocks are
// under way at once, from one tile into the next: one is multiplied, one stored, and one scaled.
// Waiting for each takes half as long again.
template <Zero kOwes>
[[gnu::always_inline]] inline void add_slice(const Slice& slice, const QuantGemmArgs& p,
                                             SpreadPrefetcher next) {
  const size_t tiles = p.rows / kRows * kVectors;
  const size_t blocks = slice.count;
  const auto inputs = [&](size_t tile, size_t block) {
    return inputs_of(p, slice.first + block) + tile / kVectors * kRows;
  };
  const auto weights = [&](size_t tile, size_t block) {
    return slice.blocks[block].codes[tile % kVectors];
  };
  // Past the end the last one is multiplied again, and not used.
  const auto after = [](size_t index, size_t count) { return smaller(index + 1, count - 1); };

  Words dots[2][kRows];
  start_dots<0>(inputs(0, 0), weights(0, 0));
  start_dots<1>(inputs(0, after(0, blocks)), weights(0, after(0, blocks)));
  _tile_stored(0, dots[0], sizeof(Words));
  for (size_t tile = 0; tile < tiles; ++tile) {
    const size_t channel = tile % kVectors * kLanes;
    float* out = p.sums + tile / kVectors * kRows * kPanelWidth + channel;
    Floats sums[kRows];
#pragma GCC unroll 16
    for (size_t r = 0; r < kRows; ++r) {
      sums[r] = slice.first == 0 ? Floats{} : load(out + r * kPanelWidth);
    }
    for (size_t block = 0; block < blocks; block += 2) {
      const bool goes_on = block + 2 < blocks;
      const size_t next_tile = goes_on ? tile : after(tile, tiles);
      const size_t even = goes_on ? block + 2 : 0;
      const size_t odd = after(even, blocks);

      start_dots<0>(inputs(next_tile, even), weights(next_tile, even));
      _tile_stored(1, dots[1], sizeof(Words));
      next.keep_up();
      add_dots<kOwes>(dots[0], inputs(tile, block), slice.blocks[block].group, channel, sums);

      start_dots<1>(inputs(next_tile, odd), weights(next_tile, odd));
      _tile_stored(0, dots[0], sizeof(Words));
      if (block + 1 == blocks) break;
      next.keep_up();
      add_dots<kOwes>(dots[1], inputs(tile, block + 1), slice.blocks[block + 1].group, channel,
                      sums);
    }
#pragma GCC unroll 16
    for (size_t r = 0; r < kRows; ++r) store(sums[r], out + r * kPanelWidth);
  }
}

// For a multiple of kRows rows.
template <Code kCode, Zero kZero>
[[gnu::noinline]] void multiply(const QuantGemmArgs& args) {
  const QuantGemmArgs p = args;  // A copy, which the stores below cannot alias.
  const Registers registers(kBlockShapes);
  const size_t slice_bytes = p.panel_bytes * smaller(kSliceBlocks, p.blocks) / p.blocks;
  Slice slice;
  GroupScales group;

  const std::byte* w = p.panel;
  for (size_t first = 0, left_in_group = 0; first < p.blocks; first += kSliceBlocks) {
    slice.first = first;
    slice.count = smaller(kSliceBlocks, p.blocks - first);
    for (size_t block = 0; block < slice.count;
         ++block, --left_in_group, w += Dot<kCode>::kBlockBytes) {
      if (left_in_group == 0) {
        w = read_group<kCode, kZero>(w, p.format, group);
        left_in_group = p.blocks_per_group;
      }
      unpack<kCode, kZero>(w, group, slice.blocks[block]);
    }
    const SpreadPrefetcher next(first + kSliceBlocks < p.blocks ? w : p.prefetch_next, slice_bytes,
                                p.rows / kRows * kVectors * slice.count);
    add_slice<kOwed<kCode, kZero>>(slice, p, next);
  }
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA::amx
