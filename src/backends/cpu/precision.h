#pragma once

#include "backends/cpu/backend.h"
#include "backends/cpu/native_numerics.h"

namespace isoline::backends::cpu {

// Where the options round. Sums, norms, softmax and the residual stream are float32 in every case.
struct Precision {
  explicit Precision(const Options& options)
      : dtype(options.dtype),
        cache(options.cache.value_or(dtype)),
        operands(dtype == DType::kBf16 ? options.kernels.bf16_operands : Encoding::kF32),
        terms(terms_for(options.activation_bits, dtype)) {
    if (dtype == DType::kBf16 && !options.kernels.is_portable)
      arithmetic = probe_rounding(options.kernels);
  }

  DType dtype;
  DType cache;
  Encoding operands;  // The activations that enter a matmul.
  size_t terms;       // Residual terms of the activations that meet integer weights.
  std::string arithmetic;

  // Only bfloat16 asks for weights to be rounded, since its dot product takes nothing else.
  Rounding rounding() const {
    Rounding result{.cache = cache, .terms = terms, .arithmetic = arithmetic};
    if (dtype == DType::kBf16) result.weights = result.operands = dtype;
    return result;
  }
  DType weights(DType stored) const { return rounding().weights.value_or(stored); }

  Encoding cache_encoding() const {
    switch (cache) {
      case DType::kF16: return Encoding::kF16;
      case DType::kBf16: return Encoding::kBf16;
      case DType::kE4m3: return Encoding::kE4m3;
      case DType::kE5m2: return Encoding::kE5m2;
      default: return Encoding::kF32;
    }
  }
};

}  // namespace isoline::backends::cpu
