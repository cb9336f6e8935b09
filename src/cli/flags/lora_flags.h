#pragma once

#include "cli/flags/flag.h"
#include "engine/options.h"

namespace isoline::cli {

// vLLM's, and NxD Inference's, which have the limits in common.
Flags vllm_lora_flags(engine::LoraOptions& options);
Flags neuron_lora_flags(engine::LoraOptions& options);

// Checks them against each other.
void settle_lora(engine::LoraOptions& options);

}  // namespace isoline::cli
