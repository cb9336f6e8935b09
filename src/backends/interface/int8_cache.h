#pragma once

#include "backends/interface/quant_blocks.h"
#include "checkpoint/rotation.h"

// Over an int8 cache, both of attention's matmuls are in integers. Each head of a query, a key and
// a value is padded with zeros to whole *runs*, rotated as checkpoint::rotate does, and rounded to
// bytes under one scale, as quant_blocks.h describes. The rotation spreads the keys' outliers.
//
// A row's softmax weights are multiplied by their values' scales, and rounded in the same way, with
// a scale for each run of positions. Queries and weights limit their pairs; see limits_pairs. The
// result is rotated back, and divided by the sum of the weights as they were before rounding.
namespace isoline::backends {

inline constexpr size_t kRunLength = checkpoint::kRotatedRun;

// What one token's key, or its value, takes in one head.
constexpr size_t int8_head_bytes(size_t head_size) {
  return (head_size + kRunLength - 1) / kRunLength * kRunLength + sizeof(float);
}

}  // namespace isoline::backends
