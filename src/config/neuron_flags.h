#pragma once

#include "base/json_fields.h"
#include "config/flag.h"
#include "loading/options.h"

namespace isoline::config {

// Those of NxD Inference's settings that are moot or refused, spelled as inference_demo's flags.
Flags inert_neuron_flags();

// vllm-neuron's override_neuron_config, whose keys are the same settings.
void apply_neuron_config(const JsonFields& config, loading::Options& options);

}  // namespace isoline::config
