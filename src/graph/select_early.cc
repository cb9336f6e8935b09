#include "graph/select_early.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "graph/op_traits.h"

namespace isoline::graph {
namespace {

bool is_row_wise(const Node& node) { return traits_of(node.op).is_row_wise; }

// Puts on the output axis every value that row-wise ops make and only such values depend on.
std::vector<Value> narrowed_values(const Graph& graph) {
  const auto readers = readers_of(graph);
  std::vector<bool> kept_whole(graph.values.size(), false);
  if (graph.hidden) kept_whole[*graph.hidden] = true;
  for (bool again = true; std::exchange(again, false);) {
    for (const Node& node : std::views::reverse(graph.nodes)) {
      const bool is_narrow = graph.values[node.output].axis == Axis::kOutputs;
      if (is_row_wise(node) && (is_narrow || !kept_whole[node.output])) continue;
      kept_whole[node.output] = true;
      for (const ValueId input : node.inputs) {
        kept_whole[input] = true;
        // Selecting for some of its matmuls would leave it unrounded for the others.
        if (!only_feeds_matmuls(input, readers[input])) continue;
        for (const Node* matmul : readers[input]) {
          again |= !kept_whole[matmul->output];
          kept_whole[matmul->output] = true;
        }
      }
    }
  }
  std::vector<Value> values = graph.values;
  for (const Node& node : graph.nodes) {
    if (!kept_whole[node.output]) values[node.output].axis = Axis::kOutputs;
  }
  return values;
}

}  // namespace

Graph select_early(const Graph& graph) {
  // All shards must agree on each value's rows, so that was settled before they were cut.
  const auto gathers = [](const Node& node) { return node.as<AllGather>() != nullptr; };
  if (std::ranges::any_of(graph.nodes, gathers)) return graph;

  Graph result{.values = narrowed_values(graph),
               .caches = graph.caches,
               .cache_groups = graph.cache_groups,
               .states = graph.states,
               .hidden = graph.hidden};
  std::map<ValueId, ValueId> replacements;
  const auto selected = [&](ValueId value, const Node& reader) {
    if (replacements.contains(value)) return replacements[value];
    if (result.values[value].axis == Axis::kOutputs) return value;
    const ValueId rows = result.values.size();
    result.values.push_back({Axis::kOutputs, result.values[value].width});
    result.nodes.push_back({reader.name + ".select", SelectOutputs{}, {value}, rows, reader.layer});
    return replacements[value] = rows;
  };

  for (Node node : graph.nodes) {
    if (is_row_wise(node) && result.values[node.output].axis == Axis::kOutputs) {
      for (ValueId& input : node.inputs) input = selected(input, node);
    }
    if (node.as<SelectOutputs>() != nullptr) {
      replacements[node.output] = node.inputs[0];
    } else {
      result.nodes.push_back(std::move(node));
    }
  }
  result.logits = selected(graph.logits, graph.nodes.back());
  return result;
}

}  // namespace isoline::graph
