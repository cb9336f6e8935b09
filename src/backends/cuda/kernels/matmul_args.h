#pragma once

#include "backends/cuda/kernels/gemm_args.h"

// The arguments of the kernels around a matmul: those of MoE and of LoRA.
namespace isoline::backends::cuda {

struct RouterArgs {
  const StepRows* rows;
  uint32_t experts;
  uint32_t top_k;
  bool is_softmax;
  bool renormalizes;
  uint32_t groups;
  uint32_t top_groups;
  float epsilon;
  const float* biases;
  const float* factors;
  Rows logits;
  Rows routes;
};
constexpr size_t shared_bytes_of(const RouterArgs& args) {
  return size_t{8} * (args.top_k + args.groups + args.experts);
}

// Sorts the picks by expert. Their order within an expert is arbitrary, and changes no bit.
struct SortArgs {
  const StepRows* rows;
  Picks picks;
  uint32_t experts;
  SortedPicks sorted;
};
inline constexpr uint32_t kMaxExperts = 4096;

// Adds up each token's picks by their shares, and then any residual.
struct CombineArgs {
  const StepRows* rows;
  Picks picks;
  uint32_t width;
  Rows sums;
  Rows residual;
  Rows out;
};

inline constexpr uint32_t kMaxLoraProjections = 4;
inline constexpr uint32_t kLoraThreads = 128;
// So few fit an SM beside the base weights' matmul. Fewer if the depth leaves them nothing.
inline constexpr uint32_t kLoraShrinkThreads = 128;
inline constexpr uint32_t kLoraShrinkSharedBytes = kLoraShrinkThreads * 4;
inline constexpr uint32_t kLoraExpandSharedBytes = kLoraThreads / 2 * kLoraRows * 16;
// That share one reading of a block's rows in shrinking.
constexpr uint32_t lora_directions_for(uint32_t rows) { return rows == kLoraRows ? 4 : 1; }

// For both LoRA shrink and expand. Expanding also does what the matmul's epilogue has left out.
struct LoraArgs {
  struct Projection {
    uint32_t node = 0;
    const uint32_t* expert_nodes = nullptr;
    uint32_t channels = 0;
    Rows sums;                    // Of the base weights.
    const float* bias = nullptr;  // For each expert, padded.
    Rows out;
  };

  const StepHeader* step;
  const StepRows* rows;
  Picks picks;
  Rows x;
  uint32_t depth;
  DType operands;
  bool is_portable;
  uint32_t count;
  Projection projections[kMaxLoraProjections];
  bool is_gated = false;
  ActivationFn fn = ActivationFn::kIdentity;
  Rows residual;
};

}  // namespace isoline::backends::cuda
