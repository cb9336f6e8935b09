#pragma once

#include <span>

#include "backends/cuda/kernels/registers.h"
#include "backends/cuda/tensor_core_model.h"

// The instructions in which the lanes of a warp exchange registers.
namespace isoline::emulator {

using backends::cuda::kernels::kWarpSize;
using backends::cuda::kernels::Words2;
using backends::cuda::kernels::Words4;

enum class WarpOp : uint8_t {
  kShuffle,
  kReduce,  // To the largest, and to the sum.
  kLoadMatrices,
  kLoadTransposed,
  kMmaBf16,
  kMmaF16,
  kMmaBytes
};

// One lane's operands. A shuffle has its value and mask in `a`, and ldmatrix the row that it names.
struct LaneInput {
  Words4 a;
  Words4 c;
  Words2 b;
};

void perform(WarpOp op, const backends::cuda::TensorCoreClass& cores,
             std::span<const LaneInput, kWarpSize> in, std::span<Words4, kWarpSize> out);

}  // namespace isoline::emulator
