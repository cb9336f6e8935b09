#pragma once

#include "graph/division.h"

namespace isoline::graph {

using Columns = std::vector<size_t>;  // In ascending order.

inline Columns columns_in(Range range) {
  return checkpoint::consecutive_rows(range.first, range.count);
}

// The least that one op can run to give some columns: a part of one group, or whole groups.
struct Heads {
  Heads(const HeadShape& shape, const Columns& columns);

  Range heads;
  Range groups;
};

// Which columns of each value one rank makes. They follow backwards from the shares that it answers
// for, so a fused projection is cut correctly however its heads are laid out.
class Needs {
 public:
  // The rank is the one at `place` in its stage.
  Needs(const Graph& graph, const Division& division, size_t stage, size_t place);

  const Columns& made(ValueId value) const { return made_[value]; }
  // None if another stage makes the value.
  Columns share_of(ValueId value) const;
  // What a node reads of one of its inputs.
  Columns taken(const Node& node, size_t input) const;
  // Whether these columns are read from the gathered value, and not from what the rank made.
  bool comes_gathered(ValueId value, const Columns& columns) const;

 private:
  void add(ValueId value, const Columns& columns);
  Columns widened(const Node& node, const Columns& columns) const;
  Columns all_of(ValueId value) const { return columns_in({0, graph_.values[value].width}); }

  const Graph& graph_;
  const Division& division_;
  size_t stage_;
  size_t place_;
  std::vector<Columns> made_;
  std::set<ValueId> embeddings_;
};

}  // namespace isoline::graph
