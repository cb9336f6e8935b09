#pragma once

#include "backends/cpu/kernels/super_block_gemv.h"
#if defined(ISOLINE_HAS_AMX)
#include "backends/cpu/kernels/amx_super_blocks.h"
#endif

// Matmuls over super-blocks for many rows. Each super-block is unpacked once, into L1, and a tile
// then sums all of it in integers.
namespace isoline::backends::cpu::ISOLINE_ISA {

// Where nibbles are faster than bytes, they stay nibbles, and each block's sum is multiplied by its
// sub-scales. Elsewhere those are folded into the weights.
template <Code kCode>
inline constexpr bool kKeepsNibbles = kCode == Code::kUint4 && !std::is_same_v<NibbleSum, ByteSum>;
inline constexpr int32_t kByteZero = Dot<Code::kUint8>::kZero;

struct UnpackedSuperBlock {
  Words codes[kMaxBlocksPerScale][kBlockSteps][kPanelWidth / kLanes];
  Words sub_scales[kMaxBlocksPerScale][kPanelWidth / kLanes];  // If it keeps nibbles.
};

// One super-block of a panel, with a byte for each weight.
struct SuperBlockWeights {
  const std::byte* codes;
  const UnpackedSuperBlock& unpacked;
  const GroupScales& group;
  size_t blocks;
  uint32_t zero;             // Taken off as the sums begin.
  bool has_zeros;            // If so, the group's are taken off as they end, and `zero` is none.
  bool is_first;             // Of its panel, so there are no sums to add to.
  const Epilogue* epilogue;  // To prefetch for, or null.
};

// (nibble - 8) * sub-scale + 128 is a byte, so two at once can be computed in 16 bits.
[[gnu::always_inline]] inline Words fold_sub_scales(Words nibbles, Shorts sub_scales) {
  const Shorts biases = (128 - 8 * sub_scales) * 0x101;
  const auto bytes =
      reinterpret_cast<Words>(reinterpret_cast<Shorts>(nibbles) * sub_scales + biases);
  return kSignedWeights ? bytes ^ 0x8080'8080U : bytes;
}

template <Code kCode>
inline constexpr bool kUnpacks = Dot<kCode>::kNibbles || kSignedWeights;

template <Code kCode>
[[gnu::always_inline]] inline void unpack_block(SuperBlockReader<kCode>& reader, size_t block,
                                                UnpackedSuperBlock& out) {
  const std::byte* sub_scales = reader.take_sub_scales();
  const std::byte* codes = reader.take(Dot<kCode>::kBlockBytes);
  for (size_t v = 0; v < kPanelWidth / kLanes; ++v) {
    const Shorts own = load_sub_scales(sub_scales + v * kLanes);
    if constexpr (kKeepsNibbles<kCode>) out.sub_scales[block][v] = reinterpret_cast<Words>(own);
    each<kBlockSteps>([&](size_t step) {
      const Words weights = Dot<kCode>::weights(codes + v * sizeof(Words), 0, step);
      constexpr bool kFolds = Dot<kCode>::kNibbles && !kKeepsNibbles<kCode>;
      out.codes[block][step][v] = kFolds ? fold_sub_scales(weights, own) : weights;
    });
  }
}

template <bool kIsNibbles>
using TileSum = std::conditional_t<kIsNibbles, NibbleSum, ByteSum>;

alignas(kCacheLine) inline constexpr float kNoSums[kMaxTileRows * kPanelWidth] = {};

// Adds a super-block to kRows by kVectors of sums, starting from `channel`.
template <bool kIsNibbles, size_t kRows, size_t kVectors>
[[gnu::always_inline]] inline void add_super_tile(const SuperBlockWeights& w,
                                                  const ActivationSuperBlock* x, size_t channel,
                                                  float* sums, SpreadPrefetcher& prefetcher) {
  using Step = UnpackedDot<TileSum<kIsNibbles>, kMaxQuantBlock>;
  const std::byte* codes = w.codes + channel * kStepLength;
  Words totals[kRows][kVectors];
  each_in_tile<kRows, kVectors>(
      [&](size_t r, size_t v) { totals[r][v] = Words{} + x[r].start * w.zero; });
  reorder(totals);
#pragma GCC unroll 1
  for (size_t block = 0; block < w.blocks; ++block) {
    const auto add_block_to = [&](Words(&dots)[kRows][kVectors]) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (size_t step = 0; step < kBlockSteps; step += 2) {
        take_steps<Step, 2>(codes, x, block * kBlockSteps + step, dots);
      }
    };
    prefetcher.keep_up();
    if constexpr (kIsNibbles) {
      asm("" : "+m"(totals));  // The block's own sums need the registers.
      Words dots[kRows][kVectors];
      each_in_tile<kRows, kVectors>(
          [&](size_t r, size_t v) { dots[r][v] = splat_word(x[r].block_starts + block); });
      add_block_to(dots);
      const Words* sub_scales = w.unpacked.sub_scales[block] + channel / kLanes;
      each_in_tile<kRows, kVectors>([&](size_t r, size_t v) {
        totals[r][v] = Step::add_scaled(dots[r][v], sub_scales[v], totals[r][v]);
      });
    } else {
      add_block_to(totals);
    }
  }
  reorder(totals);
  const float* before = w.is_first ? kNoSums : sums;
  w.has_zeros ? add_totals<Zero::kStored>(totals, w.group, x, channel, before, sums)
              : add_totals<Zero::kMiddle>(totals, w.group, x, channel, before, sums);
}

// For `count` tiles' worth of rows, from `first` on.
template <bool kIsNibbles, size_t kRows>
[[gnu::noinline]] void add_super_tiles_of(const SuperBlockWeights& weights,
                                          const ActivationSuperBlock* x, size_t first, size_t count,
                                          float* sums, SpreadPrefetcher& shared_prefetcher) {
  constexpr size_t kVectors = tile_vectors(kRows, TileSum<kIsNibbles>::kTileSums);
  const SuperBlockWeights w = weights;  // Copies, which the stores below cannot alias.
  SpreadPrefetcher prefetcher = shared_prefetcher;
  for (size_t row = first; row < first + count * kRows; row += kRows) {
    if (w.epilogue != nullptr) prefetch_rows(*w.epilogue, row, kRows);
    // A task's first panel finds its inputs in another core's cache, or in memory.
    LinePrefetcher{reinterpret_cast<uintptr_t>(x + row) + 2 * kStreamBytes}
        .keep_up<kRows * sizeof *x>();
#pragma GCC unroll 1
    for (size_t channel = 0; channel < kPanelWidth; channel += kVectors * kLanes) {
      add_super_tile<kIsNibbles, kRows, kVectors>(w, x + row, channel, sums + row * kPanelWidth,
                                                  prefetcher);
    }
  }
  shared_prefetcher = prefetcher;
}

// Cuts rows into tiles of even height.
template <bool kIsNibbles>
class SuperTiles {
 public:
  explicit SuperTiles(size_t rows)
      : count_((rows + kMostRows - 1) / kMostRows),
        height_(rows / count_),
        taller_(rows % count_) {}

  // How many tiles there are across and down.
  size_t size() const {
    return (count_ - taller_) * across(height_) + taller_ * across(height_ + 1);
  }

  void add(const SuperBlockWeights& w, const ActivationSuperBlock* x, float* sums,
           SpreadPrefetcher prefetcher) const {
    const size_t first = (count_ - taller_) * height_;
    add_rows(height_, w, x, size_t{0}, count_ - taller_, sums, prefetcher);
    if (taller_ > 0) add_rows(height_ + 1, w, x, first, taller_, sums, prefetcher);
  }

 private:
  static constexpr size_t kMostRows = kMaxTileRows * TileSum<kIsNibbles>::kTileSums / kAccumulators;

  static size_t across(size_t height) {
    return kPanelWidth / kLanes / tile_vectors(height, TileSum<kIsNibbles>::kTileSums);
  }

  template <size_t kRows = kMostRows, typename... Args>
  static void add_rows(size_t height, Args&&... args) {
    if constexpr (kRows > 2) {
      if (height < kRows) return add_rows<kRows - 1>(height, args...);
    }
    add_super_tiles_of<kIsNibbles, kRows>(args...);
  }

  size_t count_;
  size_t height_;
  size_t taller_;
};

template <Code kCode>
[[gnu::noinline]] void multiply_super_blocks(const QuantGemmArgs& args) {
  const QuantGemmArgs p = args;
  const size_t per_scale = p.format.blocks_per_scale;
  const size_t stored_bytes = p.panel_bytes * smaller(per_scale, p.blocks) / p.blocks;
  const SuperTiles<kKeepsNibbles<kCode>> tiles(p.rows);
  SuperBlockReader<kCode> reader;
  constexpr int32_t kExcess = kKeepsNibbles<kCode> ? 0 : kByteZero;
  reader.start(p, kExcess);
  UnpackedSuperBlock unpacked;

  for (size_t index = 0; index * per_scale < p.blocks; ++index) {
    const size_t blocks = smaller(per_scale, p.blocks - index * per_scale);
    const bool is_last = (index + 1) * per_scale >= p.blocks;
    const std::byte* next = is_last ? p.prefetch_next : reader.at() + stored_bytes;
    const size_t unpacking = kUnpacks<kCode> ? blocks : 0;
    size_t calls = blocks * tiles.size();
#if defined(ISOLINE_HAS_AMX)
    const bool uses_amx = amx::SuperBlockTiles::takes(p.rows, blocks);
    if (uses_amx) calls = amx::SuperBlockTiles::parts(p.rows);
#endif
    SpreadPrefetcher prefetcher(next, stored_bytes, unpacking + calls);
    reader.enter(blocks);
    for (size_t block = 0; block < unpacking; ++block) {
      prefetcher.keep_up();
      unpack_block(reader, block, unpacked);
    }
    const SuperBlockWeights w{.codes = kUnpacks<kCode>
                                           ? reinterpret_cast<const std::byte*>(unpacked.codes)
                                           : reader.take(blocks * Dot<kCode>::kBlockBytes),
                              .unpacked = unpacked,
                              .group = reader.group(),
                              .blocks = blocks,
                              .zero = p.format.has_zeros ? 0U : kExcess,
                              .has_zeros = p.format.has_zeros,
                              .is_first = index == 0,
                              .epilogue = is_last ? p.epilogue : nullptr};
    const auto* x = inputs_of<ActivationSuperBlock>(p, index);
#if defined(ISOLINE_HAS_AMX)
    if (uses_amx) {
      if (w.is_first) __builtin_memset(p.sums, 0, p.rows * kPanelWidth * sizeof(float));
      amx::SuperBlockTiles(x, p.rows, p.sums).add(w.codes, blocks, w.group, prefetcher);
      continue;
    }
#endif
    tiles.add(w, x, p.sums, prefetcher);
  }
}

inline void quant_gemm(const QuantGemmArgs& args) {
  if (args.format.blocks_per_scale == 1) {
    return with_format(args.format,
                       [&]<Code kCode, Zero kZero>() { multiply_codes<kCode, kZero>(args); });
  }
  if (args.rows <= streamed_rows(args.format.code)) return stream_super_blocks(&args, 1);
#if defined(ISOLINE_HAS_AMX)
  const amx::Registers registers(amx::kWholeShapes);
#endif
  args.format.code == Code::kUint8 ? multiply_super_blocks<Code::kUint8>(args)
                                   : multiply_super_blocks<Code::kUint4>(args);
}

}  // namespace isoline::backends::cpu::ISOLINE_ISA
