#pragma once

#include "base/range.h"
#include "graph/fuse.h"

namespace isoline::backends::cuda {

// Groups that can run on a second stream: a shared expert, beside the routing and the other
// experts. All of these are numbers of groups.
struct SideBranch {
  size_t fork;  // The branch needs nothing later than this one.
  Range groups;
  size_t join;  // The combine that adds the branch's result, and is the first to read it.
};

std::vector<SideBranch> find_side_branches(const std::vector<graph::Group>& groups);

}  // namespace isoline::backends::cuda
