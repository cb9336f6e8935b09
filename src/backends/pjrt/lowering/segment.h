#pragma once

#include <variant>

#include "backends/pjrt/lowering/cuts.h"
#include "backends/pjrt/lowering/ops.h"
#include "backends/pjrt/parameters.h"
#include "backends/pjrt/passes.h"
#include "backends/pjrt/stores.h"

namespace isoline::backends::pjrt {

// What all the programs of one backend have in common.
struct Target {
  const graph::Graph& graph;
  Cuts cuts;
  Rounding rounding;
  Geometry geometry;
  Stores stores;
};

struct ValueArgument {
  graph::ValueId value;
};
struct StoreArgument {
  size_t store;
};
using Argument = std::variant<ValueArgument, StoreArgument, Feed, const Parameter*>;

// A program's results are the stores that it takes, in their order, then `values`, and then a
// record of the `inner` ones, if there are any. With that the self-check sees into the very
// programs that serve.
struct Lowered {
  std::string text;
  std::vector<Argument> arguments;
  std::vector<size_t> stores;
  std::vector<graph::ValueId> values;  // The values that later programs read.
  std::vector<graph::ValueId> inner;   // The other outputs of its groups, one after another.
};

// Fails, naming the op, unless lower() can take it.
void check_can_lower(const graph::Node& node);

Lowered lower(const Target& target, Segment segment, const Shape& shape,
              const Parameters& parameters);

// One program as it is being written. Whatever is first asked for becomes an argument.
class Scope {
 public:
  Scope(const Target& common, const Shape& sizes) : target(common), shape(sizes) {}

  Tensor value(graph::ValueId id);
  Tensor feed(Feed::Kind kind, const graph::Rotary* rotary = nullptr);
  Tensor parameter(const Parameter& stored);
  // Assigning to it updates the store.
  Tensor& store(size_t index);

  void define(graph::ValueId id, Tensor tensor) { values_[id] = std::move(tensor); }
  Lowered finish(Segment segment);

  const Target& target;
  Shape shape;
  Program program;

 private:
  Tensor declare(Argument argument, TensorType type);

  Lowered result_;
  std::map<graph::ValueId, Tensor> values_;
  std::map<Feed, Tensor> feeds_;
  std::map<size_t, Tensor> stores_;
};

// A lowering takes a node's inputs, and gives its output, as [rows, width].

// matmuls.cc
Tensor lower_embedding(Scope& scope, const graph::Embedding& op, const NodeParameters& own);
Tensor lower_linear(Scope& scope, const NodeParameters& own, const Tensor& x);
Tensor lower_route(Scope& scope, const graph::TopKRouter& op, const NodeParameters& parameters,
                   const Tensor& logits);
Tensor lower_experts(Scope& scope, const NodeParameters& own, const Tensors& inputs, bool combines);

// sequences.cc
Tensor lower_attention(Scope& scope, const graph::Attention& op, const NodeParameters& own,
                       const Tensors& inputs);
Tensor lower_convolution(Scope& scope, const graph::Convolution& op, const NodeParameters& own,
                         const Tensor& x);
Tensor lower_gated_delta(Scope& scope, const graph::GatedDelta& op, const NodeParameters& own,
                         const Tensors& inputs);

}  // namespace isoline::backends::pjrt
