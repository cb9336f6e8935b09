#include "graph/graph.h"

#include <algorithm>
#include <array>
#include <set>

namespace isoline::graph {

size_t Graph::vocabulary_size() const {
  const auto* embedding = nodes.front().as<Embedding>();
  return embedding != nullptr ? embedding->table.rows() : values[logits].width;
}

std::string_view name_of(const Op& op) {
  constexpr std::array kNames{"embedding", "rms_norm", "linear", "rope",
                              "attention", "swiglu",   "add",    "select_outputs"};
  static_assert(kNames.size() == std::variant_size_v<Op>);
  return kNames[op.index()];
}

const Weight* matrix_of(const Node& node) {
  if (const auto* embedding = node.as<Embedding>()) return &embedding->table;
  if (const auto* linear = node.as<Linear>()) return &linear->weight;
  return nullptr;
}

std::vector<Weight> matrices_of(const Graph& graph) {
  std::vector<Weight> matrices;
  std::set<std::string_view> seen;
  for (const Node& node : graph.nodes) {
    const Weight* weight = matrix_of(node);
    if (weight != nullptr && seen.insert(weight->name()).second) matrices.push_back(*weight);
  }
  return matrices;
}

std::vector<std::vector<const Node*>> readers_of(const Graph& graph) {
  std::vector<std::vector<const Node*>> readers(graph.values.size());
  for (const Node& node : graph.nodes) {
    for (const ValueId input : node.inputs) readers[input].push_back(&node);
  }
  return readers;
}

bool only_enters_products(const std::vector<const Node*>& readers) {
  return !readers.empty() && std::ranges::all_of(readers, [](const Node* node) {
    return node->as<Linear>() != nullptr;
  });
}

}  // namespace isoline::graph
