#pragma once

#include "base/thread_pool.h"
#include "checkpoint/adapter/held_tensor.h"
#include "checkpoint/adapter/peft_config.h"
#include "graph/adapter.h"

namespace isoline::graph {

// Gives a PEFT adapter's tensors to the graph's nodes. Fails, naming the tensor, unless each finds
// a node that it fits and each module that the config targets has its tensors. DoRA reads every
// base weight that it adapts, as a backend with this `rounding` of plain weights has it.
Adapter bind_adapter(const Graph& graph, const checkpoint::PeftConfig& config,
                     const checkpoint::HeldTensors& tensors, ThreadPool& pool,
                     std::optional<DType> rounding = {});

}  // namespace isoline::graph
