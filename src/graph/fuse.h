#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "graph/op_traits.h"

namespace isoline::graph {

// Nodes that a backend can run as one. The graph is left as it is, so every fused group keeps a
// plain meaning: that of its nodes.
struct Group {
  enum class Pattern : uint8_t {
    kSingle,         // Any other node, alone.
    kLinears,        // One or more linears of the same input.
    kLinearAdd,      // linear, add
    kLinearUnary,    // linear, unary
    kGatedLinears,   // linear (gate), linear (up), glu without a clamp
    kAttention,      // [rms_norm] [rope] on each input, attention
    kGatedDelta,     // [slice] on each input, gated_delta
    kGatedDispatch,  // dispatch (gate), dispatch (up), glu without a clamp
    kCombineAdd,     // combine, add
  };

  Pattern pattern;
  std::vector<const Node*> nodes;  // In the order of execution.
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;  // Values that only the group itself reads are not among them.

  // The node of this group that makes `value`, if there is one.
  const Node* producer(ValueId value) const;
  // The node that people know one of the outputs by.
  const Node& principal(ValueId output) const;
  // One expert's part of each dispatch or combine.
  std::vector<const Node*> projections_of(size_t expert) const;
  // What a group that ends in an add adds to its first node's output.
  ValueId residual() const;
  // Such as "linear + add".
  std::string ops() const;
};

// Splits the graph's nodes into groups, in an order in which they can run. They point into `graph`.
std::vector<Group> fuse(const Graph& graph);

// Numbers the buffers of the groups' outputs, so that none shares one with a value still to be
// read. A group is among the `overlapping` if it may write before the earlier ones have ended.
std::map<ValueId, size_t> assign_buffers(const Graph& graph, const std::vector<Group>& groups,
                                         const std::set<const Group*>& overlapping = {});

}  // namespace isoline::graph
