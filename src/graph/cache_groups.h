#pragma once

#include "graph/graph.h"

namespace isoline::graph {

// Sorts the caches into groups by their layers' windows. Any block must serve any group, so the
// groups are made as alike in size as can be. A window of `max_length` or more counts as none.
void group_caches(Graph& graph, size_t max_length);

// Where each cache starts in a block of its group, given the room that each takes.
struct BlockLayout {
  BlockLayout(const Graph& graph, const std::function<size_t(const KvCache&)>& room_for);

  std::vector<size_t> offsets;  // By cache.
  size_t size = 0;              // Of the fullest group's block.
};

}  // namespace isoline::graph
