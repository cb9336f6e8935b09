#include "graph/quantize.h"

#include <algorithm>
#include <map>
#include <ranges>

namespace isoline::graph {
namespace {

Weight quantize_matrix(const Weight& matrix, const Node& node, bool is_head, const Recipe& recipe) {
  const bool kept = std::ranges::any_of(
      recipe.keep, [&](const std::string& part) { return node.name.find(part) != std::string::npos; });
  if (kept || (!node.layer && !recipe.vocabulary)) return matrix;
  // At 4 bits the head alone would lose about as much as all the layers together.
  if (is_head && recipe.rule.code == checkpoint::Code::kUint4) {
    return checkpoint::quantize(matrix, {checkpoint::Code::kUint8, checkpoint::Granularity::kChannel});
  }
  return checkpoint::quantize(matrix, recipe.rule);
}

}  // namespace

Graph quantize(Graph graph, const Recipe& recipe) {
  // The head comes first, so a table that is tied to it follows it.
  std::map<std::string, Weight> done;
  for (Node& node : std::views::reverse(graph.nodes)) {
    Weight* matrix = nullptr;
    if (auto* embedding = std::get_if<Embedding>(&node.op)) matrix = &embedding->table;
    if (auto* linear = std::get_if<Linear>(&node.op)) matrix = &linear->weight;
    if (matrix == nullptr) continue;
    const Weight result = quantize_matrix(*matrix, node, node.output == graph.logits, recipe);
    *matrix = done.emplace(matrix->name(), result).first->second;
  }
  return graph;
}

}  // namespace isoline::graph
