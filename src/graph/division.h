#pragma once

#include <set>
#include <vector>

#include "graph/graph.h"

namespace isoline::graph {

// The layers are dealt out to the *stages* of a pipeline, and the ranks of a stage share each one.
struct Layout {
  size_t tensor = 1;  // Ranks in a stage.
  size_t pipeline = 1;
  size_t unit = 1;  // Where heads do not decide, cuts fall at multiples of this.

  size_t ranks() const { return tensor * pipeline; }
  Range stage(size_t index) const { return {index * tensor, tensor}; }
};

// Heads, of which each run of heads / groups shares its keys.
struct HeadShape {
  size_t heads;
  size_t groups;
  size_t size;  // Of one head of the result.

  size_t per_group() const { return heads / groups; }
};

// For the ops that have heads.
std::optional<HeadShape> heads_of(const Graph& graph, const Node& node);

// What all ranks must agree on: which stage makes each value, which of its columns each of the
// stage's ranks answers for, and where it is gathered.
class Division {
 public:
  // The columns of every `period` that each rank of a stage has. Some ranks may have none.
  struct Shares {
    std::vector<Range> ranges;
    size_t period = 0;
  };

  Division(const Graph& graph, const Layout& layout);

  size_t stage_of(ValueId value) const { return values_[value].stage; }
  // For an embedding they are tokens, and not columns.
  const Shares& shares_of(ValueId value) const { return values_[value].shares; }
  const std::set<size_t>& stages_gathering(ValueId value) const { return values_[value].gathering; }
  const std::vector<const Node*>& readers(ValueId value) const { return readers_[value]; }
  // Whether any one column of the node's result takes all the columns of that input.
  bool reads_whole(const Node& node, size_t input) const;

 private:
  // A value takes after whichever of its inputs comes last here.
  enum class Cut : uint8_t {
    kNone,      // The value is cheap, so each rank makes whatever it needs of it.
    kAnywhere,  // At multiples of the unit.
    kFixed,     // Between heads, or within each expert.
  };

  struct Entry {
    size_t stage = 0;
    Cut cut = Cut::kNone;
    Shares shares;
    std::set<size_t> gathering;
  };

  void choose_cut(const Node& node);
  Shares evenly(size_t width) const;
  Shares by_heads(const HeadShape& shape) const;

  const Graph& graph_;
  Layout layout_;
  std::vector<std::vector<const Node*>> readers_;
  std::vector<Entry> values_;
};

}  // namespace isoline::graph
