#pragma once

#include "backends/sharded/team.h"

namespace isoline::backends::sharded {

// In the process of rank 0, which runs on whichever thread asks for a step. Any other process makes
// a WorkerGroup instead. An observer sees the whole graph, with each value put together from its
// shares.
std::unique_ptr<Backend> make_backend(const graph::Graph& graph, const Team& team);

}  // namespace isoline::backends::sharded
