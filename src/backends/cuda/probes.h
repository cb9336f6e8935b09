#pragma once

#include <span>

#include "backends/cuda/stream.h"
#include "backends/cuda/tensor_core_model.h"

namespace isoline::backends::cuda {

// Runs one instruction of the tensor cores on each of these.
void multiply_on_gpu(const Stream& stream, DType type, std::span<MmaFragments> warps,
                     bool uses_wgmma = false);

// The class whose model gives this GPU's bits, or null if none does.
const TensorCoreClass* probe_tensor_cores(const Stream& stream);

// The bandwidth of its memory, and its rate with the tensor-core instruction that the kernels use.
Limits measure_gpu(const Stream& stream, bool uses_wgmma);

}  // namespace isoline::backends::cuda
