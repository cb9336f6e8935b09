#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/json.h"
#include "models/model.h"

namespace isoline::test {

// Changes that make a mixture of experts with Gated DeltaNet in all but the second layer.
inline Json hybrid_config() {
  return {{"model_type", "qwen3_next"},
          {"head_dim", 24},
          {"full_attention_interval", 2},
          {"linear_num_key_heads", 2},
          {"linear_num_value_heads", 4},
          {"linear_key_head_dim", 7},
          {"linear_value_head_dim", 11},
          {"num_experts", 5},
          {"num_experts_per_tok", 2},
          {"moe_intermediate_size", 35},
          {"shared_expert_intermediate_size", 19}};
}

// A model of a real family, on random weights that can be changed at any time.
class EditableModel {
 public:
  using Edit = std::function<void(Matrix&)>;

  // `deltas` go over a config in which no size is a multiple of a vector.
  EditableModel(const Json& deltas, DType stored) : stored_(stored) {
    Json config = {{"model_type", "qwen3"},    {"vocab_size", 211},
                   {"hidden_size", 78},        {"intermediate_size", 149},
                   {"num_hidden_layers", 3},   {"num_attention_heads", 6},
                   {"num_key_value_heads", 2}, {"head_dim", 22},
                   {"rope_theta", 10000},      {"max_position_embeddings", 256}};
    config.update(deltas);
    auto weights = checkpoint::WeightStore::dummy(stored);
    graph_ = models::build(JsonFields(config, ""), weights).graph;
    for (graph::Node& node : graph_.nodes) adopt(node);
  }

  const graph::Graph& graph() const { return graph_; }

  // Changes every weight whose name ends in `suffix`.
  void edit(std::string_view suffix, const Edit& change) {
    for (auto& [name, values] : values_) {
      if (name.ends_with(suffix)) change(*values);
    }
  }

 private:
  void adopt(graph::Node& node) {
    if (auto* embedding = std::get_if<graph::Embedding>(&node.op)) adopt(embedding->table);
    if (auto* norm = std::get_if<graph::Norm>(&node.op)) adopt(norm->weight);
    if (auto* linear = std::get_if<graph::Linear>(&node.op)) {
      adopt(linear->weight);
      if (linear->bias) adopt(*linear->bias);
    }
    if (auto* convolution = std::get_if<graph::Convolution>(&node.op)) adopt(convolution->taps);
    if (auto* delta = std::get_if<graph::GatedDelta>(&node.op)) {
      adopt(delta->log_rates);
      adopt(delta->step_biases);
    }
    node.op = with_experts(node.op, [&](graph::Node& expert) { adopt(expert); });
  }

  void adopt(graph::Weight& weight) {
    std::shared_ptr<Matrix>& values = values_[weight.name()];
    if (!values) values = std::make_shared<Matrix>(weight.read_rows(0, weight.rows()));
    weight = {weight.name(), stored_, weight.rows(), weight.columns(),
              [values, dtype = stored_](size_t first, std::span<std::byte> out) {
                narrow(values->values().subspan(first, out.size() / size_of(dtype)), dtype,
                       out.data());
              }};
  }

  DType stored_;
  graph::Graph graph_;
  std::map<std::string, std::shared_ptr<Matrix>> values_;
};

}  // namespace isoline::test
