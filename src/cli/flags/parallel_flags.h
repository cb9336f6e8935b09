#pragma once

#include "cli/flags/flag.h"
#include "engine/options.h"

namespace isoline::cli {

Flags vllm_parallel_flags(engine::ParallelOptions& options);
Flags neuron_parallel_flags(engine::ParallelOptions& options);

}  // namespace isoline::cli
