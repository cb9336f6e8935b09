#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "checkpoint/quantization.h"

// Integer and FP4 weights are multiplied by integers. Each token's inputs are cut into *blocks*,
// which never cross a group of the weights, and each block is rounded to bytes under a scale of its
// own:
//
//   step = largest / 127;  code = round(x * (127 / largest))
//
// The weights' column factors and their rotation, if any, are first moved to the inputs. Where the
// weights allow it, the blocks of a *super-block* share one step. Their integer sums are then added
// up, times any sub-scales, and scaled only once, which is what lets a matmul near its unit's peak.
// For more precision the remainder, x - code * step, is rounded in the same way, as another
// *residual term*.
namespace isoline::backends {

inline constexpr float kLargestInputCode = 127;
inline constexpr float kNegligibleInput = 1e-30F;  // A block below this rounds to zeros.
inline constexpr size_t kMaxResidualTerms = 3;
inline constexpr size_t kMaxQuantBlock = 32;
inline constexpr size_t kMaxBlocksPerScale = checkpoint::kSuperBlock / kMaxQuantBlock;
// Of a checkpoint's nibbles, if their groups are as large. Bytes keep a scale for each block:
// without a rotation, a coarser step for the inputs would cost more than the weights' own error.
inline constexpr size_t kBlocksPerStoredScale = 4;

// The residual terms that --activation-bits asks for.
constexpr size_t terms_for(std::optional<size_t> bits, DType dtype) {
  return bits ? *bits / 8 : (dtype == DType::kF32 ? kMaxResidualTerms : 1);
}

constexpr bool quantizes_activations(checkpoint::Code code) {
  return code != checkpoint::Code::kE4m3;
}
constexpr size_t quant_block_length(checkpoint::Code code) {
  using enum checkpoint::Code;
  return code == kE2m1 || code == kUint3 || code == kUint6 ? 16 : kMaxQuantBlock;
}

// For weights that span a byte, the sum of places 2i and 2i + 1 counts towards `largest` too. That
// costs a third of a bit, and keeps a pair of products within 16 bits, which AVX2 needs to be fast.
constexpr bool limits_pairs(checkpoint::Code code) {
  return code == checkpoint::Code::kUint8 || code == checkpoint::Code::kIq4;
}

// How many residual terms a matmul's inputs get, when the options ask for `asked`.
size_t residual_terms(const checkpoint::Quantization& format, size_t asked, bool is_lm_head);

// Whether the kernels take it. Offsets, sub-scales and GGUF's own codes go only as GGUF has them,
// and a rotation only as rotated_format does.
bool has_kernels(const checkpoint::Quantization& format);

// Which columns go into which block. A group is padded to whole blocks.
struct QuantBlocks {
  static constexpr uint32_t kPadding = UINT32_MAX;

  QuantBlocks(const checkpoint::Quantization& format, size_t columns);

  size_t count() const { return places / length; }
  size_t scales() const { return ceil_div(count(), per_scale); }
  uint32_t column_at(size_t place) const {
    return order.empty() ? static_cast<uint32_t>(place) : order[place];
  }
  bool operator==(const QuantBlocks&) const = default;

  size_t length;
  size_t per_group;
  size_t per_scale = 1;  // More make a super-block.
  bool limits_pair_sums;
  size_t places;
  size_t rotated_places;
  std::vector<uint32_t> order;  // The column at each place. Empty if that is the place itself.
  checkpoint::ColumnFactors factors;
};

}  // namespace isoline::backends
