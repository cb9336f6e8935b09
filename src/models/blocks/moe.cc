#include "models/blocks/moe.h"

#include <fmt/core.h>

#include "models/blocks/config.h"

namespace isoline::models {

MoE::MoE(const JsonFields& config, size_t layers)
    : top_k(dimension(config, "num_experts_per_tok")),
      width(dimension(config, "moe_intermediate_size")),
      in_layer(layers, true) {
  require_silu(config);
  const char* key = config.has("num_local_experts") ? "num_local_experts" : "num_experts";
  experts = dimension(config, key);
  if (config.get("num_experts", experts) != experts) config.reject(key, "differs from num_experts");
  if (experts * layers > kMaxExperts) {
    config.reject(key, fmt::format("times the number of layers exceeds {}", kMaxExperts));
  }
  if (top_k > experts) {
    config.reject("num_experts_per_tok", fmt::format("is {}, of {} experts", top_k, experts));
  }
  if (top_k * width > kMaxDimension) {
    config.reject("moe_intermediate_size",
                  fmt::format("times num_experts_per_tok exceeds {}", kMaxDimension));
  }
}

void MoE::read_dense_layers(const JsonFields& config) {
  const size_t step = dimension(config, "decoder_sparse_step", 1);
  for (size_t i = 0; i < in_layer.size(); ++i) in_layer[i] = (i + 1) % step == 0;
  for (const size_t layer : config.list<size_t>("mlp_only_layers")) {
    if (layer < in_layer.size()) in_layer[layer] = false;
  }
}

ValueId MoE::operator()(Network& network, const std::string& name, ValueId x) const {
  graph::Builder& graph = network.graph;
  const size_t hidden = graph.width(x);
  const std::string all = name + ".experts";
  network.weights.unstack({all, experts, hidden, width});
  const auto each = [&](const char* projection, size_t rows, size_t columns) {
    std::vector<graph::Expert> result;
    for (size_t i = 0; i < experts; ++i) {
      const std::string module = fmt::format("{}.{}.{}", all, i, projection);
      Weight weight = network.matrix(module, rows, columns);
      result.push_back({module, std::move(weight)});
    }
    return result;
  };

  const ValueId logits = network.router_linear(name + ".gate", x, experts);
  const ValueId routes = graph.route(name + ".route", logits, {top_k, renormalize});
  std::optional<ValueId> shared;
  if (shared_width) {
    const ValueId logit = network.router_linear(name + ".shared_expert_gate", x, 1);
    const ValueId share = graph.unary(name + ".shared_score", logit, {ActivationFn::kSigmoid});
    shared = graph.mul(name + ".shared_expert", share,
                       network.swiglu(name + ".shared_expert", x, *shared_width));
  }
  const ValueId gate = graph.dispatch(all + ".gate", x, routes, each("gate_proj", width, hidden));
  const ValueId up = graph.dispatch(all + ".up", x, routes, each("up_proj", width, hidden));
  const ValueId inner = graph.glu(all + ".gate_up_proj", gate, up);
  const ValueId y =
      graph.combine(all + ".down_proj", inner, routes, each("down_proj", hidden, width));
  return shared ? graph.add(name + ".sum", y, *shared) : y;
}

}  // namespace isoline::models
