#pragma once

#include <compare>

#include "backends/cuda/kernels/args.h"
#include "backends/cuda/kernels/registers.h"

// The layout of weights and the tiles of the matmuls, which the host and the kernels share.
namespace isoline::backends::cuda {

enum class WeightKind : uint8_t {
  kF32,
  kF16,
  kBf16,
  kE4m3,
  kInt8,
  kInt4,
  kFp4,
  kInt3,
  kInt5,
  kInt6,
  kIq4
};

// What a weight's value lacks beside its scale.
enum class Zero : uint8_t { kMiddle, kStored, kOffset };

// A matrix is cut into *strips* of 16 channels, and a strip into *records* along its depth. A
// record is a row of 128 bytes for each channel, the high bits of codes of 5 or 6, the scales, any
// zero points or offsets, and any sub-scales and sub-offsets. The rows are swizzled as shared
// memory wants them, so a kernel copies a record as it is.
inline constexpr uint32_t kStripChannels = 16;
inline constexpr uint32_t kRowBytes = 128;
inline constexpr uint32_t kCodeBytes = kStripChannels * kRowBytes;

constexpr bool is_quantized(WeightKind kind) { return kind >= WeightKind::kE4m3; }
constexpr bool takes_integers(WeightKind kind) { return kind >= WeightKind::kInt8; }
constexpr uint32_t high_bits_of(WeightKind kind) {
  if (kind == WeightKind::kInt5) return 1;
  return kind == WeightKind::kInt6 ? 2 : 0;
}
// Without those.
constexpr uint32_t bits_of(WeightKind kind) {
  if (kind >= WeightKind::kInt4) return 4;
  if (is_quantized(kind)) return 8;
  return kind == WeightKind::kF32 ? 32 : 16;
}
// Places and quantization blocks are those of quant_blocks.h.
constexpr uint32_t record_places(WeightKind kind) { return 8 * kRowBytes / bits_of(kind); }
constexpr uint32_t block_places(WeightKind kind) {
  using enum WeightKind;
  return kind == kFp4 || kind == kInt3 || kind == kInt6 ? 16 : 32;
}
// Whether a code is an index into a table of levels.
constexpr bool has_levels(WeightKind kind) {
  return kind == WeightKind::kFp4 || kind == WeightKind::kIq4;
}
constexpr uint32_t record_blocks(WeightKind kind) {
  return record_places(kind) / block_places(kind);
}

// The byte offset of a 16-byte piece in rows of 128 bytes. Any eight rows then cover all the banks.
constexpr uint32_t swizzled(uint32_t row, uint32_t piece) {
  return row * kRowBytes + (piece ^ (row % 8)) * 16;
}

// Where a place is in its row, in bits and before swizzling. Codes lie where unpacking a register
// leaves them in the order that the tensor cores take.
constexpr uint32_t bit_of_place(WeightKind kind, uint32_t place) {
  if (kind == WeightKind::kE4m3)
    return 8 * (place / 16 * 16 + place % 8 / 2 * 4 + place % 2 * 2 + place % 16 / 8);
  if (has_levels(kind))
    return place / 32 * 128 + place % 16 / 4 * 32 + place % 32 / 16 * 16 + place % 4 * 4;
  if (bits_of(kind) == 4) return 8 * (place / 64 * 32 + place % 32) + place % 64 / 32 * 4;
  return place * bits_of(kind);
}

// High bits lie in *planes*, of 16 bytes for each lane of a warp. Those are shaped like the lane's
// fragment of 32 places, and each byte has fields for several such runs.
inline constexpr uint32_t kPlaneBytes = 32 * 16;

// From the start of the record.
constexpr uint32_t high_bit_of_place(WeightKind kind, uint32_t row, uint32_t place) {
  const uint32_t field = place / 32 * high_bits_of(kind);
  const uint32_t lane = row % 8 * 4 + place % 16 / 4;
  const uint32_t word = place % 32 / 16 * 2 + row / 8;
  return 8 * (kCodeBytes + field / 8 * kPlaneBytes + lane * 16 + word * 4 + place % 4) + field % 8;
}

constexpr uint32_t scales_at(WeightKind kind) {
  return kCodeBytes + high_bits_of(kind) * kPlaneBytes;
}

// Channels 8 apart are neighbours among the scales, since one thread has the sums of both.
constexpr uint32_t scale_index(uint32_t slot, uint32_t row) {
  return slot * kStripChannels + row % 8 * 2 + row / 8;
}

struct MatrixLayout {
  WeightKind kind;
  DType scale_type = DType::kF32;
  Zero zero = Zero::kMiddle;
  uint8_t scale_shift = 0;       // 2^scale_shift consecutive blocks share a slot of scales.
  uint8_t blocks_per_scale = 1;  // Of the inputs.
  uint32_t rotated_places = 0;
  uint32_t blocks = 0;
  uint32_t blocks_per_group = 0;
  uint32_t records = 0;            // In a strip.
  uint32_t zeros_at = kCodeBytes;  // Or the offsets.
  uint32_t sub_scales_at = 0;      // Zero if there are none. They have a slot for each block.
  uint32_t record_bytes = kCodeBytes;

  constexpr uint32_t sub_offsets_at() const {
    return sub_scales_at + record_blocks(kind) * kStripChannels;
  }

  constexpr size_t strip_bytes() const { return size_t{records} * record_bytes; }
  constexpr bool groups_are_whole_records() const {
    return 1U << scale_shift == record_blocks(kind);
  }
  bool operator==(const MatrixLayout&) const = default;
};

// The kernels read E4M3 over 256, which is cheapest, and FP4 doubled, which makes it whole.
constexpr float scale_gain(WeightKind kind) {
  if (kind == WeightKind::kE4m3) return 256;
  return kind == WeightKind::kFp4 ? 0.5F : 1;
}

// Of a format without zero points. FP4's doubled values are raised by 12.
constexpr uint32_t symmetric_zero(WeightKind kind) {
  switch (kind) {
    case WeightKind::kFp4: return 12;
    case WeightKind::kIq4: return 128;
    case WeightKind::kInt3: return 4;
    default: return 1U << (bits_of(kind) + high_bits_of(kind) - 1);
  }
}

struct StripMatrix {
  const std::byte* strips = nullptr;
  uint32_t strip_count = 0;
  const float* factors = nullptr;  // By channel, as is the bias.
  const float* bias = nullptr;
  const uint32_t* columns = nullptr;  // Of each place; null if it is the place itself.
  const float* column_factors = nullptr;
};

// A linear's matrix, or one for each expert. A launch skips the experts that have no strips.
struct MatrixBank {
  StripMatrix first;
  const StripMatrix* experts = nullptr;
};

// A *pick* is a row and one of its experts, and has the number row * top_k + slot. The results of
// experts have a row for each pick. Without routes, picks are just rows.
struct Picks {
  Rows routes;
  uint32_t top_k = 1;
  uint32_t per_input = 1;  // How many share a row of the input.
};

// An expert's part of the sorted picks.
struct ExpertSpan {
  uint32_t expert;
  uint32_t first;
  uint32_t count;
};

struct SortedPicks {
  ExpertSpan* spans = nullptr;  // One for each expert. Those with picks come first.
  uint32_t* picks = nullptr;
};

struct EmbeddingArgs {
  const StepHeader* step;
  const int32_t* sampled_tokens;
  MatrixLayout layout;
  StripMatrix table;
  uint32_t places;
  uint32_t first_token;
  uint32_t tokens;
  uint32_t node;
  DType operands;
  Rows out;
};

// What a block of quantized activations has beside its codes.
struct BlockScale {
  float scale;
  // With zero points, minus the sum of the codes; with offsets, the bits of that times the scale.
  // Else kShifterBits plus the tensor cores' sum for weights of zero. Each block of a super-block
  // has minus the sum of all its codes.
  uint32_t start;
};

// An integer that is added to these bits gives the float 1.5 * 2^23 plus that integer.
inline constexpr uint32_t kShifterBits = 0x4B40'0000;

struct QuantizeArgs {
  const StepRows* rows;
  Picks picks;
  Rows x;
  MatrixLayout layout;
  uint32_t places;
  uint32_t padded_places;  // To whole records.
  MatrixBank bank;
  uint32_t terms;
  size_t term_stride;  // In bytes.
  Rows out;            // A pick's row is the codes of whole records, and then their BlockScales.
};
inline constexpr uint32_t kQuantizeThreads = 128;
// In quantizing and in fused row ops, a lane has four columns in each half of its warp's.
inline constexpr uint32_t kWarpColumns = 256;

inline constexpr uint32_t kMaxGemmMatrices = 3;

// The tiles for decoding have stages for only the rows that a launch can have, and as many as suit
// its number of blocks.
struct DecodeRing {
  uint32_t rows = 0;
  uint32_t stage_bytes = 0;
  uint32_t stages = 0;
  uint32_t slices = 1;
  uint32_t handover_step = 0;  // From which on the next kernel may start.
  // Whether the first weights are fetched bit by bit. All at once, they would fill the memory's
  // queues for microseconds, and the kernel that is still running would wait behind them.
  bool is_paced = false;
};
inline constexpr uint32_t kMostDecodeStages = 6;

// Multiplies x by up to three matrices of one layout. For each result y:
//
//   y = (partial + y) * factors + bias;  out = fn(y) * multiplier + residual
//
// where any part may be absent. If `is_gated`, out = fn(y of matrix 0) * (y of matrix 1).
struct GemmArgs {
  const StepRows* rows;
  SortedPicks sorted;       // With these, it is a grouped matmul.
  uint32_t first_pick = 0;  // Only the picks from here to there are stored.
  uint32_t end_pick = kNoIndex;
  uint32_t splits;  // Blocks along the grid's x that share a span.
  DecodeRing ring;
  Rows x;
  uint32_t x_bytes;  // Of a row. Beyond them it counts as zeros.
  uint32_t picks_per_x = 1;
  MatrixLayout layout;
  MatrixBank matrices[kMaxGemmMatrices];
  Rows outs[kMaxGemmMatrices];
  uint32_t first_blocks[kMaxGemmMatrices];  // Of each matrix, along the grid's y.
  bool leaves_raw = false;                  // Without the factors and the bias.
  bool is_gated = false;
  ActivationFn fn = ActivationFn::kIdentity;
  Rows partial;
  Rows multiplier;
  Rows residual;
};

// The blocks of a pair have neighbouring tiles, and fetch half each of the operand that they share.
enum class Sharing : uint8_t { kNothing, kWeights, kActivations };

// For the matmuls on wgmma. Their grid is only notional, and a few blocks for each SM go through
// it.
struct RingArgs {
  kernels::TensorMap x;  // Unless the matmul is grouped. A box is a slab, or half of a shared one.
  kernels::TensorMap block_scales;  // Likewise. A box has 16 bytes of each of a tile's rows.
  GemmArgs gemm;
  uint32_t box_rows = 0;  // Of a whole slab.
  Sharing sharing = Sharing::kNothing;
  uint32_t grid_x = 0;  // In pairs, if they share.
  uint32_t grid_y = 0;
};

// Each output is one chain in ascending k, so a tile's shape cannot change a bit.
enum class Math : uint8_t { kMmaBf16, kMmaF16, kMmaBytes, kFma };

struct GemmFamily {
  WeightKind kind;
  Math math;
  Zero zero = Zero::kMiddle;  // A kernel for super-blocks reads it from the layout instead.
  uint32_t blocks_per_scale = 1;

  auto operator<=>(const GemmFamily&) const = default;
};

// Of one activation.
constexpr uint32_t operand_bytes(GemmFamily family) {
  if (takes_integers(family.kind)) return 1;
  return family.math == Math::kFma ? 4 : 2;
}

// Of the tensor cores, for 16-bit and FP8 weights.
constexpr DType operand_type(GemmFamily family) {
  return family.math == Math::kMmaBf16 ? DType::kBf16 : DType::kF16;
}

struct GemmTile {
  uint32_t channels;
  uint32_t tokens;
  uint32_t channel_warps;
  uint32_t token_warps;
  uint32_t depth;              // Records in a stage of the pipeline.
  uint32_t shared_kib = 0;     // Unless it is for decoding, it has as many stages as fit.
  uint32_t copying_warps = 0;  // If there are none, those that multiply copy too.
  bool uses_wgmma = false;
  uint32_t most_slices = 0;

  constexpr bool is_sliced() const { return most_slices > 0; }
  constexpr bool is_for_decoding() const { return shared_kib == 0; }
  constexpr uint32_t threads(uint32_t slices = 1) const {
    return 32 * (channel_warps * token_warps * slices + copying_warps);
  }
  constexpr uint32_t most_threads() const { return threads(is_sliced() ? most_slices : 1); }
};

constexpr GemmTile sliced_tile(uint32_t tokens, uint32_t depth, uint32_t most_slices = 6) {
  return {32, tokens, 2, 1, depth, 0, 0, false, most_slices};
}

inline constexpr uint32_t kMostTiles = 9;

// Those with wgmma come last.
constexpr uint32_t tile_count(GemmFamily family, bool with_wgmma) {
  // Files of under four bits are too rare to repay compiling a third.
  if (family.math == Math::kFma || family.kind == WeightKind::kInt3) return 2;
  if (takes_integers(family.kind) && family.blocks_per_scale == 1) return 3;
  if (is_quantized(family.kind)) return with_wgmma ? 5 : 3;
  return with_wgmma ? 9 : 5;
}

// From the smallest up. Decoding has narrow tiles, so that every SM streams weights without
// split-K.
constexpr GemmTile tile_of(GemmFamily family, uint32_t variant) {
  constexpr GemmTile kFma[] = {{32, 4, 1, 4, 1, 48}, {64, 32, 1, 4, 1, 64}};
  constexpr GemmTile kInteger[] = {
      sliced_tile(4, 1), {32, 32, 2, 4, 1, 0, 4}, {128, 64, 4, 2, 1, 98}};
  constexpr GemmTile kUnpacked[] = {sliced_tile(8, 2),
                                    {32, 32, 2, 2, 2, 0, 4},
                                    {128, 64, 4, 2, 1, 98},
                                    {64, 64, 4, 1, 1, 104, 4, true},
                                    {128, 128, 8, 1, 1, 208, 4, true}};
  constexpr GemmTile kPlain[kMostTiles] = {sliced_tile(8, 2),
                                           {32, 32, 2, 2, 4, 0, 4},
                                           {32, 64, 2, 2, 2, 96},
                                           {64, 64, 2, 2, 1, 64},
                                           {128, 128, 2, 2, 1, 98},
                                           {32, 64, 1, 4, 2, 192, 4, true},
                                           {64, 64, 1, 4, 2, 192, 4, true},
                                           {128, 128, 1, 8, 1, 192, 4, true},
                                           {256, 128, 1, 8, 1, 192, 4, true}};
  if (family.math == Math::kFma) return kFma[variant];
  // With 128 channels, two stages of 6 bits would not fit.
  if ((family.kind == WeightKind::kInt6 && variant == 2) ||
      (family.kind == WeightKind::kInt3 && variant == 1))
    return {64, 64, 2, 4, 1, 98};
  // More slices would only wait for the chain of multiplications.
  if (family.kind == WeightKind::kE4m3 && variant == 0) return sliced_tile(8, 2, 4);
  // Blocks of 16 have twice the terms to hold in registers.
  if (block_places(family.kind) == 16 && variant == 0) return sliced_tile(4, 1, 4);
  if (takes_integers(family.kind) && family.blocks_per_scale == 1) return kInteger[variant];
  return is_quantized(family.kind) ? kUnpacked[variant] : kPlain[variant];
}

constexpr uint32_t sums_stride(uint32_t channels) { return 4 * (channels + 4); }
inline constexpr uint32_t kWgmmaEpilogueTokens = 32;

// With the widest scales that the family may have.
constexpr uint32_t most_record_bytes(GemmFamily family) {
  const uint32_t scale_bytes = family.zero == Zero::kStored ? 5 : 4;
  if (!is_quantized(family.kind)) return kCodeBytes;
  if (family.blocks_per_scale > 1) return kCodeBytes + 10 * kStripChannels;
  return scales_at(family.kind) + record_blocks(family.kind) * kStripChannels * scale_bytes;
}

// The shared memory of a tile for decoding. A stage holds each strip's records, and then a row for
// each token: its activations, their BlockScales, and 16 bytes that keep the rows' banks apart. In
// a sliced tile each warp has stages for its one strip, after some fixed bytes for the sums.
struct DecodeMemory {
  constexpr DecodeMemory(GemmFamily family, GemmTile tile)
      : strip_bytes(tile.depth * most_record_bytes(family)),
        x_bytes(tile.depth * record_places(family.kind) * operand_bytes(family)),
        x_scale_bytes(takes_integers(family.kind) ? tile.depth * record_blocks(family.kind) * 8
                                                  : 0),
        x_stride(x_bytes + x_scale_bytes + 16) {}

  uint32_t strip_bytes;
  uint32_t x_bytes;
  uint32_t x_scale_bytes;
  uint32_t x_stride;
};
inline constexpr uint32_t kSlicedFixedBytes = 3200;

// That of any other tile. For each record, a stage holds the strips' records, the tokens'
// activations in swizzled slabs of 128 bytes, and their BlockScales. At the end the sums take its
// place, and after them comes each token's row of x. With wgmma each super-block has 16 bytes of
// every token's BlockScales; and the stages stay in use, so a few tokens' sums follow them, and
// then the mbarriers.
struct GemmMemory {
  constexpr GemmMemory(GemmFamily family, GemmTile tile) {
    const WeightKind kind = family.kind;
    strip_bytes = most_record_bytes(family);
    slabs = record_places(kind) * operand_bytes(family) / kRowBytes;
    const uint32_t unit = tile.uses_wgmma ? 8 * kRowBytes : kRowBytes;
    x_at = (tile.channels / kStripChannels * strip_bytes + unit - 1) / unit * unit;
    x_scales_at = x_at + slabs * tile.tokens * kRowBytes;
    if (takes_integers(kind)) {
      const uint32_t super_blocks = record_blocks(kind) > family.blocks_per_scale ? 2 : 1;
      x_scales_stride = tile.uses_wgmma ? 16 * super_blocks : record_blocks(kind) * 8 + 16;
    }
    record_bytes = x_scales_at + tile.tokens * x_scales_stride;
    stages = 1024 * tile.shared_kib / (tile.depth * record_bytes);
    const uint32_t pipeline = stages * tile.depth * record_bytes;
    sums_at = tile.uses_wgmma ? pipeline : 0;
    const uint32_t staged = !tile.uses_wgmma     ? tile.tokens
                            : is_quantized(kind) ? kWgmmaEpilogueTokens
                                                 : 0;
    const uint32_t sums_end = sums_at + staged * sums_stride(tile.channels);
    tail_at = pipeline > sums_end ? pipeline : sums_end;
    bytes = tail_at + (tile.uses_wgmma ? 16 * stages : 4 * tile.tokens);
  }

  uint32_t strip_bytes = 0;
  uint32_t slabs = 0;
  uint32_t x_at = 0;
  uint32_t x_scales_at = 0;
  uint32_t x_scales_stride = 0;
  uint32_t record_bytes = 0;
  uint32_t stages = 0;
  uint32_t sums_at = 0;
  uint32_t tail_at = 0;
  uint32_t bytes = 0;
};

// X(name, tiles, kind, math, zero, blocks per scale). The kernels are gemm_NAME_0, gemm_NAME_1 and
// so on.
#define ISOLINE_GEMM_FAMILIES(X)                   \
  X(bf16, 9, kBf16, kMmaBf16, kMiddle, 1)          \
  X(f16, 9, kF16, kMmaF16, kMiddle, 1)             \
  X(e4m3_bf16, 5, kE4m3, kMmaBf16, kMiddle, 1)     \
  X(e4m3_f16, 5, kE4m3, kMmaF16, kMiddle, 1)       \
  X(int8_by_256, 5, kInt8, kMmaBytes, kMiddle, 8)  \
  X(int4_by_256, 5, kInt4, kMmaBytes, kMiddle, 8)  \
  X(int4_by_128, 5, kInt4, kMmaBytes, kMiddle, 4)  \
  X(int8, 3, kInt8, kMmaBytes, kMiddle, 1)         \
  X(int8_zeros, 3, kInt8, kMmaBytes, kStored, 1)   \
  X(int6, 3, kInt6, kMmaBytes, kMiddle, 1)         \
  X(int5, 3, kInt5, kMmaBytes, kMiddle, 1)         \
  X(int5_offsets, 3, kInt5, kMmaBytes, kOffset, 1) \
  X(int4, 3, kInt4, kMmaBytes, kMiddle, 1)         \
  X(int4_zeros, 3, kInt4, kMmaBytes, kStored, 1)   \
  X(int4_offsets, 3, kInt4, kMmaBytes, kOffset, 1) \
  X(int3, 2, kInt3, kMmaBytes, kMiddle, 1)         \
  X(int3_offsets, 2, kInt3, kMmaBytes, kOffset, 1) \
  X(iq4, 3, kIq4, kMmaBytes, kMiddle, 1)           \
  X(fp4, 3, kFp4, kMmaBytes, kMiddle, 1)           \
  X(fma_f32, 2, kF32, kFma, kMiddle, 1)            \
  X(fma_f16, 2, kF16, kFma, kMiddle, 1)            \
  X(fma_bf16, 2, kBf16, kFma, kMiddle, 1)          \
  X(fma_e4m3, 2, kE4m3, kFma, kMiddle, 1)

}  // namespace isoline::backends::cuda
