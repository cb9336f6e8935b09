#pragma once

#include <optional>
#include <vector>

#include "base/json_fields.h"
#include "models/blocks/network.h"

namespace isoline::models {

// A mixture of experts (MoE), in place of an MLP: a router chooses a few small MLPs for each token.
struct MoE {
  static constexpr size_t kMaxExperts = size_t{1} << 17U;  // In all the layers together.

  struct Keys {
    const char* width = "moe_intermediate_size";
    const char* experts = "num_experts";  // num_local_experts means the same.
    const char* top_k = "num_experts_per_tok";
  };

  MoE(const JsonFields& config, size_t layers, const Keys& keys);
  MoE(const JsonFields& config, size_t layers) : MoE(config, layers, Keys{}) {}

  // For the families in which some layers may keep their MLP.
  void read_dense_layers(const JsonFields& config);
  ValueId operator()(Network& network, const std::string& name, ValueId x) const;
  // The module `name`, which holds the experts, for a family that has its own router.
  ValueId run_experts(Network& network, const std::string& name, ValueId x, ValueId routes) const;

  size_t experts;
  size_t top_k;
  size_t width;
  bool renormalize = true;
  graph::Glu glu;
  bool has_biases = false;             // gpt-oss's, which also interleaves gate and up.
  std::optional<size_t> shared_width;  // Of one more expert, which every token takes.
  std::vector<bool> in_layer;
};

// DeepSeek V3's MoE. A bias on the scores balances the load without changing the shares, experts
// are chosen from the best few groups, and the shared experts have no gate.
struct GroupedMoE : private MoE {
  using MoE::in_layer;

  GroupedMoE(const JsonFields& config, size_t layers, graph::TopKRouter::Scoring scoring);

  ValueId operator()(Network& network, const std::string& name, ValueId x) const;

  graph::TopKRouter router;
};

// Routes by the sigmoids of the logits, to which the stored vector `bias` is added for choosing.
ValueId route_by_sigmoid(Network& network, const std::string& name, ValueId logits,
                         const std::string& bias, graph::TopKRouter router);

}  // namespace isoline::models
