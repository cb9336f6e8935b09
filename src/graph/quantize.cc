#include "graph/quantize.h"

#include <algorithm>
#include <map>
#include <ranges>

namespace isoline::graph {
namespace {

using checkpoint::Code;
using checkpoint::ColumnFactors;
using checkpoint::Granularity;

// Of a dispatch's experts, which all see the same input, this many are enough to judge it by.
constexpr size_t kSampledExperts = 4;

// Matmuls of one input share their factors, so that a backend need round that input only once.
// The head is left out: its large columns meet large inputs, and balancing them triples its error.
std::map<ValueId, ColumnFactors> balance_inputs(const Graph& graph) {
  std::map<ValueId, std::vector<Weight>> readers;
  std::map<ValueId, checkpoint::ReadGains> gains;
  for (const Node& node : graph.nodes) {
    const auto* norm = node.as<Norm>();
    if (norm != nullptr && norm->weight.columns() == graph.values[node.output].width) {
      gains[node.output] = [op = *norm] { return op.gains(); };
    }
    const auto* linear = node.as<Linear>();
    if (linear != nullptr && node.layer && !linear->is_router) {
      readers[node.inputs[0]].push_back(linear->weight);
    }
    if (node.as<Dispatch>() == nullptr) continue;
    for (const Node& expert : experts_of(node.op) | std::views::take(kSampledExperts)) {
      readers[node.inputs[0]].push_back(*matrix_of(expert));
    }
  }
  std::map<ValueId, ColumnFactors> factors;
  for (auto& [input, matrices] : readers) {
    factors[input] = checkpoint::balance_columns(std::move(matrices), gains[input]);
  }
  return factors;
}

class Quantizer {
 public:
  Quantizer(const Graph& graph, const Recipe& recipe)
      : recipe_(recipe),
        logits_(graph.head().output),
        balances_(recipe.rule.granularity == Granularity::kRotated) {
    if (balances_) balance_ = balance_inputs(graph);
  }

  void apply(Node& node) {
    const ColumnFactors shared = node.inputs.empty() ? nullptr : balance_[node.inputs[0]];
    // In a combine each expert has an input of its own.
    const bool alone = balances_ && node.as<Combine>() != nullptr;
    node.op = with_experts(std::move(node.op), [&](Node& expert) {
      replace_matrix(expert, alone ? checkpoint::balance_columns({*matrix_of(expert)}) : shared);
    });
    replace_matrix(node, shared);
  }

 private:
  bool is_kept(const Node& node) const {
    const auto* linear = node.as<Linear>();
    return (linear != nullptr && linear->is_router) || (!node.layer && !recipe_.vocabulary) ||
           std::ranges::any_of(recipe_.keep, [&](const std::string& part) {
             return node.name.find(part) != std::string::npos;
           });
  }

  void replace_matrix(Node& node, const ColumnFactors& factors) {
    Weight* matrix = nullptr;
    if (auto* embedding = std::get_if<Embedding>(&node.op)) matrix = &embedding->table;
    if (auto* linear = std::get_if<Linear>(&node.op)) matrix = &linear->weight;
    if (matrix == nullptr) return;

    checkpoint::Rule rule = recipe_.rule;
    // Every error in the head goes straight into a logit, so it keeps 8 bits.
    if (node.output == logits_ && rule.code == Code::kUint4) {
      rule = {Code::kUint8, balances_ ? Granularity::kRotatedChannel : Granularity::kChannel};
    }
    const Weight result = is_kept(node) ? *matrix : checkpoint::quantize(*matrix, rule, factors);
    *matrix = done_.emplace(matrix->name(), result).first->second;
  }

  const Recipe& recipe_;
  ValueId logits_;
  bool balances_;
  std::map<ValueId, ColumnFactors> balance_;
  std::map<std::string, Weight> done_;
};

}  // namespace

Graph quantize(Graph graph, const Recipe& recipe) {
  Quantizer quantizer(graph, recipe);
  // The head comes first, so a table that is tied to it follows it.
  for (Node& node : std::views::reverse(graph.nodes)) quantizer.apply(node);
  return graph;
}

}  // namespace isoline::graph
