#pragma once

#include "checkpoint/weight_store.h"
#include "models/encoder.h"

// The vision encoder of Qwen3-VL and Qwen3.5. Each of its outputs is a token's embedding, and then
// what DeepStack adds to that token after each of the language model's first layers.
namespace isoline::models::qwen_vision {

inline constexpr const char* kModule = "visual";

// Where the two families differ.
struct Style {
  bool deep_stack;
  TokenId start_token;  // The default. The other three follow it.
};

// Null unless both the config and the checkpoint have one. Its tensors are then set aside.
std::shared_ptr<const Encoder> build(const JsonFields& config, checkpoint::WeightStore& weights,
                                     size_t output_size, const Style& style);

}  // namespace isoline::models::qwen_vision
