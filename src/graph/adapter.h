#pragma once

#include <map>

#include "graph/graph.h"

namespace isoline::graph {

// What an adapter does to one embedding, norm or linear.
struct LoraDelta {
  std::optional<Weight> weight;  // A weight or a bias here replaces the op's own.
  std::optional<Weight> bias;
  std::optional<LowRank> low_rank;
};

// A variant of a model. It belongs to no family: it names nodes of the graph.
struct Adapter {
  std::map<std::string, LoraDelta> deltas;

  const LoraDelta* find(const Node& node) const {
    const auto found = deltas.find(node.name);
    return found != deltas.end() ? &found->second : nullptr;
  }

  // The node itself, or any of its experts.
  bool affects(const Node& node) const;
  // The node's op, as a sequence with this adapter runs it.
  Op apply(const Node& node) const;
  size_t rank() const;  // The largest.
};

}  // namespace isoline::graph
