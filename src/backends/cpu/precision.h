#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "backends/interface/backend.h"

namespace isoline::backends::cpu {

// Where --dtype rounds. Sums, norms, softmax and the residual stream are float32 in every case.
struct Precision {
  Precision(DType dtype, const Kernels& kernels)
      : cache(dtype), operands(dtype == DType::kBf16 ? kernels.bf16_operands : Encoding::kF32) {}

  DType cache;
  Encoding operands;  // The activations that enter a product.

  // Only bfloat16 asks for weights to be rounded, since its dot product takes nothing else.
  Rounding rounding() const {
    if (cache == DType::kBf16) return {.weights = cache, .operands = cache, .cache = cache};
    return {.cache = cache};
  }
  DType weights(DType stored) const { return rounding().weights.value_or(stored); }

  Encoding cache_encoding() const {
    if (cache == DType::kF32) return Encoding::kF32;
    return cache == DType::kF16 ? Encoding::kF16 : Encoding::kBf16;
  }
};

}  // namespace isoline::backends::cpu
