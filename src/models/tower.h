#pragma once

#include <optional>

#include "base/json_fields.h"
#include "base/token.h"
#include "checkpoint/weight_store.h"
#include "graph/graph.h"

namespace isoline::models {

// The vision tower of Qwen3-VL and Qwen3.5. A patch's features are its pixels, and then its row of
// the table of positions. Each output is a token's embedding, and then what DeepStack adds to that
// token after each of the language model's first layers.
struct Tower {
  graph::Graph graph;
  size_t patch_side = 0;
  size_t patch_frames = 0;
  size_t merge = 0;  // A token is a square of this many patches a side.
  size_t deep_outputs = 0;
  std::optional<graph::Weight> positions;  // A square grid, row by row.

  TokenId image_token = 0;
  TokenId video_token = 0;
  TokenId start_token = 0;
  TokenId end_token = 0;
};

// Where the two families differ.
struct TowerStyle {
  bool deep_stack;
  TokenId start_token;  // The default. The other three follow it.
};

// None unless both the config and the checkpoint have one. Without it, its tensors are set aside.
std::optional<Tower> build_tower(const JsonFields& config, checkpoint::WeightStore& weights,
                                 size_t output_size, const TowerStyle& style);

}  // namespace isoline::models
