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
  ValueId norm(const std::string& name, ValueId x, size_t size);
  ValueId mlp(const std::string& name, ValueId x, size_t width, bool bias = false);

  checkpoint::WeightStore& weights;
  float epsilon;
  float norm_offset;
  Plain plain;
  graph::Builder graph;
};

}  // namespace isoline::models
