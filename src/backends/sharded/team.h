#pragma once

#include "backends/interface/backend.h"
#include "base/thread_pool.h"
#include "base/topology.h"
#include "collective/group.h"
#include "graph/division.h"

// Runs a graph on several ranks, each with a backend of its own for its shard. Rank 0, the
// *leader*, tells the others what to run, and to its caller looks like any other backend.
namespace isoline::backends::sharded {

struct Team {
  using MakeBackend =
      std::function<std::unique_ptr<Backend>(const graph::Graph&, ThreadPool&, collective::Link&)>;

  collective::Group& group;   // Must outlive every backend of the team.
  graph::Layout layout;       // Any ranks beyond it have no part.
  std::vector<Place> places;  // Of this process's ranks.
  MakeBackend make_backend;
  // Whether the stages have cores of their own, and so can work on parts of a step at once.
  bool overlaps = false;

  Range ranks() const { return {0, layout.ranks()}; }
};

}  // namespace isoline::backends::sharded
