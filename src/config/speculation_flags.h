#pragma once

#include "config/flag.h"
#include "loading/options.h"

namespace isoline::config {

Flags vllm_speculation_flags(loading::SpeculationOptions& options);
Flags neuron_speculation_flags(loading::SpeculationOptions& options);

// Refuses what the flags together leave incomplete.
void check_speculation(const loading::Options& options);

}  // namespace isoline::config
