#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "models/config.h"
#include "models/delta_net.h"
#include "models/model.h"
#include "models/moe.h"
#include "models/rotary.h"

namespace isoline::models {

struct Projections {
  ValueId queries;
  ValueId keys;
  ValueId values;
};

// Adds the ops of the module `name`, whose input is `x`, to the network.
template <typename Result>
using Part = std::function<Result(Network& network, const std::string& name, ValueId x)>;

// A pre-norm transformer with rotary positions, grouped-query attention and a SwiGLU MLP, for
// which some layers may have a DeltaNet or an MoE. The fields are where its families differ.
struct Decoder {
  // Reads what all the families spell alike.
  explicit Decoder(const JsonFields& fields);

  Model build(checkpoint::WeightStore& weights) const;

  JsonFields outer;
  JsonFields config;  // The language model's part of that.
  bool tied;
  size_t layers;
  size_t hidden_size;
  size_t heads;
  size_t kv_heads;
  size_t head_size;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  bool gated_attention = false;
  bool with_mtp_head = false;
  double default_epsilon = 1e-6;
  float norm_offset = 0;
  RotaryStyle rotary;
  std::vector<std::optional<size_t>> windows;  // By layer.
  std::optional<DeltaNet> delta_net;
  std::optional<MoE> moe;
  std::optional<TowerStyle> tower;  // If the family may have one.
  // For a family that stores these otherwise than as a linear for each of their projections.
  Part<Projections> projections;
  Part<ValueId> mlp;

  bool is_wrapped() const { return outer.has("text_config"); }
};

}  // namespace isoline::models
