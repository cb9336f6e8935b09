#pragma once

#include <memory>

#include "backends/interface/device.h"
#include "base/thread_pool.h"

// Runs the graph as the model built it, node by node, in float32. Slow, and hard to get wrong.
namespace isoline::backends::reference {

Footprint footprint(const graph::Graph& graph, const Capacity& capacity);

// `pool` must outlive the backend.
std::unique_ptr<Backend> make_backend(graph::Graph graph, ThreadPool& pool);

std::shared_ptr<Device> make_device();

}  // namespace isoline::backends::reference
