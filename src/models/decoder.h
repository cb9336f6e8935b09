#pragma once

#include <optional>
#include <vector>

#include "models/config.h"
#include "models/model.h"

namespace isoline::models {

// A pre-norm transformer with rotary positions, grouped-query attention and a SwiGLU MLP. The
// fields are where its families differ.
struct Decoder {
  // Reads what all the families spell alike.
  explicit Decoder(const JsonFields& fields);

  Model build(checkpoint::WeightStore& weights) const;

  JsonFields config;
  size_t layers;
  size_t hidden_size;
  size_t heads;
  size_t kv_heads;
  size_t head_size;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  std::vector<std::optional<size_t>> windows;  // By layer.
};

}  // namespace isoline::models
