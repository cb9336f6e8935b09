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
  ValueId router_linear(const std::string& name, ValueId x, size_t outputs, bool bias = false);
  // Over each span of `size` elements, or else the whole row.
  ValueId norm(const std::string& name, ValueId x, std::optional<size_t> size = std::nullopt);
  // An RMSNorm that has no weight. Its name must not end in "norm", or peft's patterns would match.
  ValueId normalize(const std::string& name, ValueId x, std::optional<size_t> size = std::nullopt);
  ValueId gated_mlp(const std::string& name, ValueId x, size_t width, bool bias = false);
  // The stored vector of this name, as the value of every token.
  ValueId constant(const std::string& name, size_t size);
  ValueId scale(const std::string& name, ValueId x, double factor);
  // One of so many equal parts of x.
  ValueId part(const std::string& name, ValueId x, size_t index, size_t parts);
  // x + y, where y is what the module `name` made of x.
  ValueId residual(const std::string& name, ValueId x, ValueId y) {
    return graph.add(name + ".residual", x, y);
  }

  checkpoint::WeightStore& weights;
  float epsilon;
  float norm_offset;
  Plain plain;
  ActivationFn activation = ActivationFn::kSilu;  // Of a gated MLP.
  graph::Norm::Kind norm_kind = graph::Norm::Kind::kRms;
  bool norm_bias = false;
  graph::Builder graph;
};

}  // namespace isoline::models
