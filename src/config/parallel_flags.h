#pragma once

#include "config/flag.h"
#include "loading/options.h"

namespace isoline::config {

Flags vllm_parallel_flags(loading::ParallelOptions& options);
Flags neuron_parallel_flags(loading::ParallelOptions& options);

}  // namespace isoline::config
