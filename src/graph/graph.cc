#include "graph/graph.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/portable_math.h"

namespace isoline::graph {

std::vector<float> GatedDelta::rates() const {
  std::vector<float> rates = log_rates.read_all();
  for (float& rate : rates) {
    if (!std::isnan(rate)) rate = static_cast<float>(portable::exp(std::clamp(rate, -88.F, 88.F)));
  }
  return rates;
}

std::vector<float> Norm::gains() const {
  std::vector<float> result = weight.read_all();
  for (float& gain : result) gain += offset;
  return result;
}

std::vector<float> Norm::biases() const {
  return bias ? bias->read_all() : std::vector<float>(weight.columns());
}

std::vector<float> TopKRouter::biases(size_t experts) const {
  return bias ? bias->read_all() : std::vector<float>(experts);
}

std::vector<float> TopKRouter::factors(size_t experts) const {
  std::vector<float> result =
      expert_scales ? expert_scales->read_all() : std::vector(experts, 1.0F);
  for (float& factor : result) factor *= scale;
  return result;
}

const Node& Graph::head() const {
  return *std::find_if(nodes.rbegin(), nodes.rend(),
                       [](const Node& node) { return !is_one_of<Unary, Scale>(node.op); });
}

size_t Graph::vocabulary_size() const {
  const auto* embedding = nodes.front().as<Embedding>();
  return embedding != nullptr ? embedding->table.rows() : values[logits].width;
}

const Weight* matrix_of(const Node& node) {
  if (const auto* embedding = node.as<Embedding>()) return &embedding->table;
  if (const auto* linear = node.as<Linear>()) return &linear->weight;
  return nullptr;
}

std::span<const Node> linears_of(const Node& node) {
  return experts_of(node.op).empty() ? std::span(&node, 1) : experts_of(node.op);
}

std::span<const Node> experts_of(const Op& op) {
  if (const auto* dispatch = std::get_if<Dispatch>(&op)) return *dispatch->experts;
  if (const auto* combine = std::get_if<Combine>(&op)) return *combine->experts;
  return {};
}

Op with_experts(Op op, const std::function<void(Node&)>& edit) {
  const std::span<const Node> own = experts_of(op);
  if (own.empty()) return op;
  auto copies = std::make_shared<std::vector<Node>>(own.begin(), own.end());
  std::ranges::for_each(*copies, edit);
  return is_one_of<Dispatch>(op) ? Op(Dispatch{copies}) : Op(Combine{copies});
}

std::vector<const Node*> all_nodes(const Graph& graph) {
  std::vector<const Node*> nodes;
  for (const Node& node : graph.nodes) {
    nodes.push_back(&node);
    for (const Node& expert : experts_of(node.op)) nodes.push_back(&expert);
  }
  return nodes;
}

std::vector<Weight> matrices_of(const Graph& graph) {
  std::vector<Weight> matrices;
  std::set<std::string_view> seen;
  for (const Node* node : all_nodes(graph)) {
    const Weight* weight = matrix_of(*node);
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

bool is_causal(const Graph& graph) {
  return std::ranges::none_of(graph.nodes, [](const Node& node) {
    return node.as<Attention>() != nullptr && !node.as<Attention>()->causal;
  });
}

bool sees_whole_images(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    return node.as<Attention>() != nullptr && node.as<Attention>()->sees_whole_images;
  });
}

size_t largest_top_k(const Graph& graph) {
  size_t most = 1;
  for (const Node& node : graph.nodes) {
    if (!experts_of(node.op).empty()) most = std::max(most, graph.values[node.inputs[1]].width / 2);
  }
  return most;
}

size_t feature_width(const Graph& graph) {
  size_t width = 0;
  for (const Node& node : graph.nodes) {
    const size_t own = graph.values[node.output].width;
    if (const auto* input = node.as<Input>()) width = std::max(width, input->first + own);
    if (const auto* inject = node.as<Inject>()) width = std::max(width, inject->first + own);
  }
  return width;
}

bool only_feeds_matmuls(ValueId value, const std::vector<const Node*>& readers) {
  return !readers.empty() && std::ranges::all_of(readers, [&](const Node* node) {
    return node->as<Linear>() != nullptr ||
           (!experts_of(node->op).empty() && node->inputs[0] == value);
  });
}

std::vector<bool> rounded_values(const Graph& graph) {
  const auto readers = readers_of(graph);
  std::vector<bool> rounded(graph.values.size(), false);
  for (const Node& node : graph.nodes) {
    const auto* gather = node.as<AllGather>();
    rounded[node.output] = gather != nullptr
                               ? gather->feeds_matmuls
                               : only_feeds_matmuls(node.output, readers[node.output]);
  }
  return rounded;
}

}  // namespace isoline::graph
