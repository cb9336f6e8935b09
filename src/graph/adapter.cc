#include "graph/adapter.h"

#include <algorithm>

namespace isoline::graph {

bool Adapter::affects(const Node& node) const {
  return find(node) != nullptr || std::ranges::any_of(experts_of(node.op), [&](const Node& expert) {
           return affects(expert);
         });
}

Op Adapter::apply(const Node& node) const {
  Op op = with_experts(node.op, [&](Node& expert) { expert.op = apply(expert); });
  const LoraDelta* delta = find(node);
  if (delta == nullptr) return op;
  if (auto* linear = std::get_if<Linear>(&op)) {
    if (delta->weight) linear->weight = *delta->weight;
    if (delta->bias) linear->bias = delta->bias;
    linear->low_rank = delta->low_rank;
  } else if (auto* embedding = std::get_if<Embedding>(&op)) {
    if (delta->weight) embedding->table = *delta->weight;
    embedding->low_rank = delta->low_rank;
  } else {
    auto& norm = std::get<Norm>(op);
    if (delta->weight) norm.weight = *delta->weight;
    if (delta->bias) norm.bias = delta->bias;
  }
  return op;
}

size_t Adapter::rank() const {
  size_t largest = 0;
  for (const auto& [name, delta] : deltas) {
    if (delta.low_rank) largest = std::max(largest, delta.low_rank->up.columns());
  }
  return largest;
}

}  // namespace isoline::graph
