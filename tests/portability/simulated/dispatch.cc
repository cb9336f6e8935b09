// Linked in place of the product's dispatch.cc.

#include "backends/cpu/kernels/kernels.h"

namespace isoline::backends::cpu {

// clang-format off
namespace simulated_avx512 { extern const Kernels kKernels; }
namespace simulated_avx512_vnni { extern const Kernels kKernels; }
namespace simulated_avx512_bf16 { extern const Kernels kKernels; }
namespace simulated_avx512_amx { extern const Kernels kKernels; }
// clang-format on

std::vector<const Kernels*> supported_kernels() {
  return {&simulated_avx512::kKernels, &simulated_avx512_vnni::kKernels,
          &simulated_avx512_bf16::kKernels, &simulated_avx512_amx::kKernels};
}

}  // namespace isoline::backends::cpu
