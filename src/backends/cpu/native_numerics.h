#pragma once

#include <string>

#include "backends/cpu/kernels/kernels.h"

// What isoline finds out at startup about kernels that are not portable.
namespace isoline::backends::cpu {

// Names how they round BF16 matmuls: "amx" if test matrices come out as Intel's manual says, and
// else that with a digest of the results. So CPUs that differ never share a fingerprint.
std::string probe_rounding(const Kernels& native);

// How many times as fast as `portable` they multiply a prefill's BF16 matrices, on one core.
double measure_speedup(const Kernels& native, const Kernels& portable);

}  // namespace isoline::backends::cpu
