#include "graph/quantize.h"

#include <algorithm>
#include <map>
#include <ranges>

namespace isoline::graph {
namespace {

using checkpoint::Code;
using checkpoint::ColumnFactors;
using checkpoint::Granularity;

// Linears of one input share their factors, so that a backend need round that input only once.
// The head is left out: its large columns meet large inputs, and balancing them triples its error.
std::map<ValueId, ColumnFactors> balance_inputs(const Graph& graph) {
  std::map<ValueId, std::vector<Weight>> readers;
  for (const Node& node : graph.nodes) {
    const auto* linear = node.as<Linear>();
    if (linear != nullptr && node.layer) readers[node.inputs[0]].push_back(linear->weight);
  }
  std::map<ValueId, ColumnFactors> factors;
  for (auto& [input, matrices] : readers) {
    factors[input] = checkpoint::balance_columns(std::move(matrices));
  }
  return factors;
}

bool is_kept(const Node& node, const Recipe& recipe) {
  return (!node.layer && !recipe.vocabulary) ||
         std::ranges::any_of(recipe.keep, [&](const std::string& part) {
           return node.name.find(part) != std::string::npos;
         });
}

}  // namespace

Graph quantize(Graph graph, const Recipe& recipe) {
  std::map<ValueId, ColumnFactors> balance;
  if (recipe.rule.granularity == Granularity::kSmallGroup) balance = balance_inputs(graph);

  // The head comes first, so a table that is tied to it follows it.
  std::map<std::string, Weight> done;
  for (Node& node : std::views::reverse(graph.nodes)) {
    Weight* matrix = nullptr;
    if (auto* embedding = std::get_if<Embedding>(&node.op)) matrix = &embedding->table;
    if (auto* linear = std::get_if<Linear>(&node.op)) matrix = &linear->weight;
    if (matrix == nullptr) continue;

    checkpoint::Rule rule = recipe.rule;
    // Every error in the head goes straight into a logit, so it keeps 8 bits.
    if (node.output == graph.logits && rule.code == Code::kUint4) {
      rule = {Code::kUint8, Granularity::kChannel};
    }
    const ColumnFactors factors = node.inputs.empty() ? nullptr : balance[node.inputs[0]];
    const Weight result =
        is_kept(node, recipe) ? *matrix : checkpoint::quantize(*matrix, rule, factors);
    *matrix = done.emplace(matrix->name(), result).first->second;
  }
  return graph;
}

}  // namespace isoline::graph
