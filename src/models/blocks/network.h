#pragma once

#include <string>

#include "checkpoint/weight_store.h"
#include "graph/builder.h"

namespace isoline::models {

using graph::ValueId;
using graph::Weight;

// A graph under construction, whose ops take the weights that are stored under their names.
struct Network {
  using Plain = checkpoint::Module::Plain;

  Weight matrix(const std::string& name, size_t rows, size_t columns) const;
  ValueId linear(const std::string& name, ValueId x, size_t outputs, bool bias = false);
  // A linear with few outputs, which are gates or routes.
  ValueId router_linear(const std::string& name, ValueId x, size_t outputs);
  // RMSNorm, over each span of `size` elements or else the whole row.
  ValueId norm(const std::string& name, ValueId x, std::optional<size_t> size = std::nullopt);
  ValueId swiglu(const std::string& name, ValueId x, size_t width, bool bias = false);
  // x + y, where y is what the module `name` made of x.
  ValueId residual(const std::string& name, ValueId x, ValueId y) {
    return graph.add(name + ".residual", x, y);
  }

  checkpoint::WeightStore& weights;
  float epsilon;
  float norm_offset;
  Plain plain;
  graph::Builder graph;
};

}  // namespace isoline::models
