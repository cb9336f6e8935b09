#pragma once

#include "checkpoint/adapter/modules.h"
#include "checkpoint/adapter/peft_config.h"
#include "graph/adapter.h"

namespace isoline::graph {

// With target_parameters, peft adapts all of a layer's experts by one pair of tensors for each
// stack, gate_up_proj and down_proj. Takes those, and returns the change to each expert's linears.
// `wrappers` is what the config's names have in front of "layers".
std::map<std::string, LoraDelta> bind_stacked_experts(const Graph& graph,
                                                      const checkpoint::PeftConfig& config,
                                                      const std::string& wrappers,
                                                      checkpoint::AdapterModules& modules);

}  // namespace isoline::graph
