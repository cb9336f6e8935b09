#pragma once

#include "checkpoint/dummy.h"
#include "graph/adapter.h"

namespace isoline::test {

// What an adapter does, wherever that can be done.
struct AdapterShape {
  size_t rank = 0;
  bool gains = false;
  bool biases = false;
  bool weights = false;  // It replaces them, in norms too.
  DType stored = DType::kF32;
  size_t expert_stride = 1;  // Only one in so many of the experts' matrices is changed.
};

inline graph::Adapter random_adapter(const graph::Graph& graph, const AdapterShape& shape) {
  graph::Adapter adapter;
  size_t experts_seen = 0;
  for (const graph::Node* each : graph::all_nodes(graph)) {
    const graph::Node& node = *each;
    const auto random = [&](const char* part, size_t rows, size_t columns) {
      return checkpoint::random_weight(node.name + part, shape.stored, rows, columns);
    };
    if (const auto* norm = node.as<graph::Norm>(); norm != nullptr && shape.weights) {
      adapter.deltas[node.name].weight = random(".new", 1, norm->weight.columns());
    }
    const graph::Weight* matrix = graph::matrix_of(node);
    if (matrix == nullptr) continue;
    const bool is_linear = node.as<graph::Linear>() != nullptr;
    if (is_linear && node.inputs.empty() && ++experts_seen % shape.expert_stride != 0) continue;
    const size_t width = graph.values[node.output].width;
    graph::LoraDelta change;
    if (shape.weights) change.weight = random(".new", matrix->rows(), matrix->columns());
    if (shape.biases && is_linear) change.bias = random(".new_bias", 1, width);
    if (shape.rank > 0) {
      change.low_rank = {is_linear ? random(".down", shape.rank, matrix->columns())
                                   : random(".down", matrix->rows(), shape.rank),
                         random(".up", width, shape.rank), 0.7F};
      if (shape.gains) change.low_rank->gains = random(".gains", 1, width).read_all();
    }
    if (change.weight || change.bias || change.low_rank) adapter.deltas[node.name] = change;
  }
  return adapter;
}

}  // namespace isoline::test
