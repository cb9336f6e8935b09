#pragma once

#include "checkpoint/weight_store.h"
#include "graph/graph.h"
#include "models/qwen_vision/processor.h"

namespace isoline::models::qwen_vision {

// A patch's features are its pixels, and then its embedding from the table of positions.
struct EncoderGraph {
  graph::Graph graph;
  Patching patching;
  graph::Weight positions;  // A square grid, row by row.
};

// `config` is the vision_config, and `prefix` starts its tensors' names.
EncoderGraph build_graph(const JsonFields& config, const std::string& prefix,
                         checkpoint::WeightStore& weights, size_t output_size, bool deep_stack);

}  // namespace isoline::models::qwen_vision
