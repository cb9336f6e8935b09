#pragma once

#include "backends/cuda/kernels/gemm_args.h"
#include "backends/cuda/kernels/numbers.h"

namespace isoline::backends::cuda::kernels {

ISOLINE_DEVICE uint32_t expert_of(const Picks& picks, uint32_t pick) {
  if (picks.routes.data == nullptr) return 0;
  const float* experts = floats_of(picks.routes, pick / picks.top_k);
  return static_cast<uint32_t>(load(experts + pick % picks.top_k));
}

ISOLINE_DEVICE StripMatrix matrix_of(const MatrixBank& bank, uint32_t expert) {
  return bank.experts != nullptr ? load(bank.experts + expert) : bank.first;
}

}  // namespace isoline::backends::cuda::kernels
