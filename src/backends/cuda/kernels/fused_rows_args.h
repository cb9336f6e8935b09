#pragma once

#include <optional>

#include "backends/cuda/kernels/matmul_args.h"

namespace isoline::backends::cuda {

// Ops whose row depends on the same row of their inputs alone. Those that are there run in an order
// that covers what models have between two matmuls: the combine after the first elementwise op, the
// norm after the second, and the quantizing last.
struct FusedRowsArgs {
  const StepRows* rows;
  std::optional<ElementwiseArgs> elementwise[3];
  std::optional<CombineArgs> combine;
  std::optional<NormArgs> norm;  // An RMS norm, whose whole row is in the first block.
  std::optional<QuantizeArgs> quantize;
  // These two run beside the others, in the last block along the grid's y.
  std::optional<RouterArgs> route;
  std::optional<SortArgs> sort;
  uint32_t* finished_blocks;
};
static_assert(std::is_trivially_copyable_v<FusedRowsArgs>);

inline constexpr uint32_t kFusedRowsThreads = kMostNormTerms / kWarpColumns * 32;

}  // namespace isoline::backends::cuda
