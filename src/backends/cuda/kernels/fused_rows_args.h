#pragma once

#include <variant>

#include "backends/cuda/kernels/matmul_args.h"

namespace isoline::backends::cuda {

// An op whose row depends on the same row of its inputs alone.
using RowOp = std::variant<ElementwiseArgs, NormArgs, QuantizeArgs, RouterArgs, CombineArgs>;

inline constexpr uint32_t kMaxFusedOps = 8;
inline constexpr uint32_t kFusedRowsThreads = 512;

struct FusedRowsArgs {
  const StepRows* rows;
  uint32_t count = 0;
  RowOp ops[kMaxFusedOps];
  SortArgs sort;  // If it has experts, the last block to finish does this too.
  uint32_t* finished_blocks;
};
static_assert(std::is_trivially_copyable_v<FusedRowsArgs> && sizeof(FusedRowsArgs) <= 4096);

}  // namespace isoline::backends::cuda
