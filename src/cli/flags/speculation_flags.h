#pragma once

#include "cli/flags/flag.h"
#include "engine/options.h"

namespace isoline::cli {

Flags vllm_speculation_flags(engine::SpeculationOptions& options);
Flags neuron_speculation_flags(engine::SpeculationOptions& options);

// Refuses what the flags together leave incomplete.
void check_speculation(const engine::Options& options);

}  // namespace isoline::cli
