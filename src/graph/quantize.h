#pragma once

#include <string>
#include <vector>

#include "checkpoint/quantize.h"
#include "graph/graph.h"

namespace isoline::graph {

// How to quantize a model as it loads.
struct Recipe {
  checkpoint::Rule rule;
  bool vocabulary = false;        // Whether the head and the embedding table are quantized too.
  std::vector<std::string> keep;  // Modules whose paths contain one of these are left alone.
};

// The same graph on quantized matrices. None of them may be quantized already.
Graph quantize(Graph graph, const Recipe& recipe);

}  // namespace isoline::graph
