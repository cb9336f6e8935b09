#pragma once

#include "backends/cuda/kernels/gemm_args.h"
#include "backends/interface/device.h"
#include "backends/interface/quant_blocks.h"

namespace isoline::backends::cuda {

// Where the backend rounds. With portable numerics, and in float32, it is where the CPU does.
struct Precision {
  Precision(const BackendOptions& options, bool is_portable)
      : uses_mma(!is_portable && options.dtype != DType::kF32) {
    rounding.cache = options.cache.value_or(options.dtype);
    rounding.terms = terms_for(options.activation_bits, options.dtype);
    if (uses_mma || options.dtype == DType::kBf16) {
      rounding.weights = rounding.operands = options.dtype;
    }
    // Only the tensor cores need float16, and a trained B is often among its subnormals.
    rounding.rounds_lora = options.dtype != DType::kF16;
  }

  // The format of what enters a matmul. Chains of multiply-adds take it in floats.
  Rows operand_format() const {
    if (uses_mma) return {.type = rounding.operands};
    return {.rounds_to_bf16 = rounding.operands == DType::kBf16};
  }

  bool uses_mma;  // For floats. Integers always go to the tensor cores, whose sums are then exact.
  Rounding rounding;
};

}  // namespace isoline::backends::cuda
