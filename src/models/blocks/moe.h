#pragma once

#include <optional>
#include <vector>

#include "base/json_fields.h"
#include "models/blocks/network.h"

namespace isoline::models {

// A mixture of experts (MoE), in place of an MLP: a router chooses a few small MLPs for each token.
struct MoE {
  static constexpr size_t kMaxExperts = size_t{1} << 17U;  // In all the layers together.

  // Reads what all the families spell alike.
  MoE(const JsonFields& config, size_t layers);

  // For the families in which some layers may keep their MLP.
  void read_dense_layers(const JsonFields& config);
  ValueId operator()(Network& network, const std::string& name, ValueId x) const;

  size_t experts;
  size_t top_k;
  size_t width;
  bool renormalize = true;
  std::optional<size_t> shared_width;  // Of one more expert, which every token takes.
  std::vector<bool> in_layer;
};

}  // namespace isoline::models
