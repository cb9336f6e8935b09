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
  const Change* change = find(node);
  if (change == nullptr) return op;
  if (auto* linear = std::get_if<Linear>(&op)) {
    if (change->weight) linear->weight = *change->weight;
    if (change->bias) linear->bias = change->bias;
    linear->low_rank = change->low_rank;
  } else if (auto* embedding = std::get_if<Embedding>(&op)) {
    if (change->weight) embedding->table = *change->weight;
    embedding->low_rank = change->low_rank;
  } else {
    auto& norm = std::get<RmsNorm>(op);
    if (change->weight) norm.weight = *change->weight;
    if (change->bias) norm.bias = change->bias;
  }
  return op;
}

size_t Adapter::rank() const {
  size_t largest = 0;
  for (const auto& [name, change] : changes) {
    if (change.low_rank) largest = std::max(largest, change.low_rank->up.columns());
  }
  return largest;
}

}  // namespace isoline::graph
