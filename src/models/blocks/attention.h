#pragma once

#include "models/blocks/network.h"
#include "models/blocks/rotary.h"

namespace isoline::models {

// Grouped-query attention with rotary positions. It is causal unless the config says otherwise.
class Attention {
 public:
  using Window = std::optional<size_t>;

  struct Style {
    // The defaults for two keys, if they are not the heads' number and their share of hidden_size.
    std::optional<size_t> kv_heads;
    std::optional<size_t> head_size;
    bool qkv_bias = false;
    bool output_bias = false;
    bool qk_norm = false;
    bool has_sinks = false;
    bool rotates = true;
    bool sees_whole_images = false;
    bool slides_both_ways = false;  // Whether a window has a meaning if it is not causal.
    std::optional<double> scale;    // Of the scores, if that is not 1 / sqrt(head_size).
    RotaryStyle rotary;
  };

  struct Qkv {
    ValueId queries;
    ValueId keys;
    ValueId values;
  };

  Attention(const JsonFields& config, const Style& style);

  // The whole module, from q_proj, k_proj and v_proj to o_proj.
  ValueId operator()(Network& network, const std::string& name, ValueId x,
                     Window window = std::nullopt) const;
  // The same, where q_proj gives each head's query and then the gate of its output.
  ValueId gated(Network& network, const std::string& name, ValueId x) const;
  // What lies between those projections, for a family that has its own.
  ValueId attend(Network& network, const std::string& name, Qkv qkv,
                 Window window = std::nullopt) const;

  // The steps, for a family that does more between them.
  Qkv project(Network& network, const std::string& name, ValueId x) const;
  ValueId rotate(Network& network, const std::string& name, ValueId x) const;
  ValueId mix(Network& network, const std::string& name, Qkv qkv, Window window) const;

  const size_t heads;
  const size_t kv_heads;
  const size_t head_size;
  const PositionEncoding positions;

 private:
  Style style_;
  bool is_causal_;
  std::shared_ptr<const graph::Rotary> rotary_;
};

ValueId with_query_gains(Network& network, const std::string& name, ValueId queries,
                         const PositionEncoding& positions);

}  // namespace isoline::models
