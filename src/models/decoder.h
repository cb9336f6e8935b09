#pragma once

#include <optional>
#include <vector>

#include "models/config.h"
#include "models/delta_net.h"
#include "models/mixture.h"
#include "models/model.h"
#include "models/rotary.h"

namespace isoline::models {

// A pre-norm transformer with rotary positions, grouped-query attention and a SwiGLU MLP, for
// which some layers may have a DeltaNet or a mixture. The fields are where its families differ.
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
  bool with_predictor = false;
  float norm_offset = 0;
  RotaryStyle rotary;
  std::vector<std::optional<size_t>> windows;  // By layer.
  std::optional<DeltaNet> delta_net;
  std::optional<Mixture> mixture;
  std::optional<TowerStyle> tower;  // If the family may have one.

  bool is_wrapped() const { return outer.has("text_config"); }
};

}  // namespace isoline::models
