#pragma once

#include "models/blocks/network.h"
#include "models/blocks/rotary.h"

namespace isoline::models {

// Multi-head latent attention (MLA). The cache holds one vector for all heads: a token's rotary
// key, and then its latent. kv_b_proj never expands it, but takes the queries into the latent space
// and the results out of it. The expanded form rounds differently, so prefill does the same.
class LatentAttention {
 public:
  explicit LatentAttention(const JsonFields& config, const RotaryStyle& style = {});

  ValueId operator()(Network& network, const std::string& name, ValueId x) const;

  const PositionEncoding positions;

 private:
  ValueId queries(Network& network, const std::string& name, ValueId x) const;
  ValueId keys(Network& network, const std::string& name, ValueId x) const;

  size_t heads_;
  std::optional<size_t> query_rank_;
  size_t rank_;
  size_t turned_;  // Of a query's elements, and those that have no position.
  size_t unturned_;
  size_t value_size_;
  bool bias_;
  std::shared_ptr<graph::Rotary> rotary_;
};

}  // namespace isoline::models
