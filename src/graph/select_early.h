#pragma once

#include "graph/graph.h"

namespace isoline::graph {

// Moves select_outputs as early as it can go, to just after the last attention, so that the rest of
// the last layer runs only for the tokens whose logits are wanted. Values keep their ids.
Graph select_early(const Graph& graph);

}  // namespace isoline::graph
