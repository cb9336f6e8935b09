#pragma once

#include "graph/adapter.h"
#include "graph/division.h"

namespace isoline::graph {

// What one rank computes of a graph. Only heads and output channels are cut, and then gathered, so
// no sum crosses ranks and every element has the bits that it has in the whole graph.
struct Shard {
  // Which columns of which of the whole graph's values one of the shard's own holds.
  struct Origin {
    ValueId value = 0;
    checkpoint::Selection columns;  // Null if it is only on its way to another op or rank.
  };

  // All shards have the same gathers in the same order, also those in which they have no part. The
  // logits are the rank's share: side by side, those of the last stage make the whole.
  Graph graph;
  std::vector<Origin> origins;  // By value.

  Adapter share_of(const Adapter& adapter) const;
};

// The graph has been through select_early, if it is to be: all ranks must agree on a value's rows.
Shard shard(const Graph& graph, const Layout& layout, size_t rank);

}  // namespace isoline::graph
