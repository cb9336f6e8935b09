#pragma once

#include "config/flag.h"
#include "loading/options.h"

namespace isoline::config {

// vLLM's, and NxD Inference's, which have the limits in common.
Flags vllm_lora_flags(loading::LoraOptions& options);
Flags neuron_lora_flags(loading::LoraOptions& options);

// Checks them against each other.
void settle_lora(loading::LoraOptions& options);

}  // namespace isoline::config
