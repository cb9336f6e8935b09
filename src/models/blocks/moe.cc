#include "models/blocks/moe.h"

#include <fmt/core.h>

#include <map>

#include "models/blocks/config.h"

namespace isoline::models {

namespace {

struct Projection {
  const char* name;
  size_t rows;
  size_t columns;
  const char* stack;  // The tensor that holds it for all experts, where it is each `step`th row.
  size_t first;
  size_t step;
};

Weight bias_of(checkpoint::WeightStore& weights, const std::string& module, const Projection& part,
               const std::optional<Weight>& stacked, size_t expert) {
  if (!stacked) return weights.take_vector(module + ".bias", part.rows);
  auto elements = std::make_shared<std::vector<size_t>>(part.rows);
  for (size_t i = 0; i < part.rows; ++i) (*elements)[i] = part.first + i * part.step;
  return stacked->select_rows(std::make_shared<std::vector<size_t>>(1, expert))
      .select_elements(elements);
}

}  // namespace

MoE::MoE(const JsonFields& config, size_t layers, const Keys& keys)
    : top_k(dimension(config, keys.top_k)),
      width(dimension(config, keys.width)),
      in_layer(layers, true) {
  require_silu(config);
  const char* key = config.has("num_local_experts") ? "num_local_experts" : keys.experts;
  experts = dimension(config, key);
  if (config.get(keys.experts, experts) != experts)
    config.reject(key, fmt::format("differs from {}", keys.experts));
  if (experts * layers > kMaxExperts) {
    config.reject(key, fmt::format("times the number of layers exceeds {}", kMaxExperts));
  }
  if (top_k > experts) {
    config.reject(keys.top_k, fmt::format("is {}, of {} experts", top_k, experts));
  }
  if (top_k * width > kMaxDimension) {
    config.reject(keys.width, fmt::format("times {} exceeds {}", keys.top_k, kMaxDimension));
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
  const ValueId logits = network.router_linear(name + ".gate", x, experts);
  const ValueId routes = graph.route(name + ".route", logits, {top_k, renormalize});
  std::optional<ValueId> shared;
  if (shared_width) {
    const ValueId logit = network.router_linear(name + ".shared_expert_gate", x, 1);
    const ValueId share = graph.unary(name + ".shared_score", logit, {ActivationFn::kSigmoid});
    shared = graph.mul(name + ".shared_expert", share,
                       network.gated_mlp(name + ".shared_expert", x, *shared_width));
  }
  const ValueId y = run_experts(network, name + ".experts", x, routes);
  return shared ? graph.add(name + ".sum", y, *shared) : y;
}

ValueId MoE::run_experts(Network& network, const std::string& name, ValueId x,
                         ValueId routes) const {
  graph::Builder& graph = network.graph;
  checkpoint::WeightStore& weights = network.weights;
  const size_t hidden = graph.width(x);
  weights.unstack({name, experts, hidden, width, /*is_interleaved=*/has_biases});
  const bool are_biases_stacked = has_biases && weights.has_prefix(name + ".down_proj_bias");
  std::map<std::string, std::optional<Weight>> stacks;
  const auto each = [&](const Projection& part) {
    std::optional<Weight>& biases = stacks[part.stack];
    if (are_biases_stacked && !biases) {
      biases = weights.take_tensor(fmt::format("{}.{}_bias", name, part.stack),
                                   {experts, part.step * part.rows});
    }
    std::vector<graph::Expert> result;
    for (size_t i = 0; i < experts; ++i) {
      const std::string module = fmt::format("{}.{}.{}", name, i, part.name);
      Weight weight = network.matrix(module, part.rows, part.columns);
      result.push_back({module, std::move(weight)});
      if (has_biases) result.back().bias = bias_of(weights, module, part, biases, i);
    }
    return result;
  };
  const ValueId gate = graph.dispatch(name + ".gate", x, routes,
                                      each({"gate_proj", width, hidden, "gate_up_proj", 0, 2}));
  const ValueId up = graph.dispatch(name + ".up", x, routes,
                                    each({"up_proj", width, hidden, "gate_up_proj", 1, 2}));
  return graph.combine(name + ".down_proj", graph.glu(name + ".gate_up_proj", gate, up, glu),
                       routes, each({"down_proj", hidden, width, "down_proj", 0, 1}));
}

GroupedMoE::GroupedMoE(const JsonFields& config, size_t layers, graph::TopKRouter::Scoring scoring)
    : MoE(config, layers, {.experts = "n_routed_experts"}),
      router{top_k, config.get("norm_topk_prob", true), scoring} {
  const bool by_softmax = scoring == graph::TopKRouter::Scoring::kSoftmax;
  require_text(config, "scoring_func", by_softmax ? "softmax" : "sigmoid");
  require_text(config, "topk_method", "noaux_tc");
  at_most(config, "moe_layer_freq", 1, 1);
  router.scale = static_cast<float>(positive(config, "routed_scaling_factor", 1));
  router.groups = dimension(config, "n_group", 1);
  router.top_groups = at_most(config, "topk_group", 1, router.groups);
  if (router.top_groups == router.groups) router.groups = router.top_groups = 1;
  if (by_softmax && router.groups > 1) config.reject("topk_group", "must equal n_group");
  if (config.get<size_t>("n_shared_experts", 1) > 0)
    shared_width = width * at_most(config, "n_shared_experts", 1, kMaxDimension / width);
  const auto dense = config.get<size_t>("first_k_dense_replace", 0);
  for (size_t i = 0; i < layers; ++i) in_layer[i] = i >= dense;
}

ValueId GroupedMoE::operator()(Network& network, const std::string& name, ValueId x) const {
  const ValueId logits = network.router_linear(name + ".gate", x, experts);
  const ValueId routes =
      router.scoring == graph::TopKRouter::Scoring::kSoftmax
          ? network.graph.route(name + ".route", logits, router)
          : route_by_sigmoid(network, name, logits, name + ".gate.e_score_correction_bias", router);
  if (!shared_width) return run_experts(network, name + ".experts", x, routes);
  const ValueId shared = network.gated_mlp(name + ".shared_experts", x, *shared_width);
  return network.graph.add(name + ".sum", run_experts(network, name + ".experts", x, routes),
                           shared);
}

ValueId route_by_sigmoid(Network& network, const std::string& name, ValueId logits,
                         const std::string& bias, graph::TopKRouter router) {
  router.scoring = graph::TopKRouter::Scoring::kIdentity;
  router.bias = network.weights.take_vector(bias, network.graph.width(logits));
  const ValueId scores = network.graph.unary(name + ".scores", logits, {ActivationFn::kSigmoid});
  return network.graph.route(name + ".route", scores, std::move(router));
}

}  // namespace isoline::models
