#pragma once

#include <memory>
#include <span>
#include <vector>

#include "graph/fuse.h"

namespace isoline::backends::pjrt {

// Consecutive groups that are one program, or a gather by itself.
using Segment = std::span<const graph::Group>;

const graph::Node* gather_in(Segment segment);

// Where a graph is cut into programs.
class Cuts {
 public:
  explicit Cuts(const graph::Graph& graph);
  Cuts(const Cuts&) = delete;
  Cuts& operator=(const Cuts&) = delete;

  // A prompt's layer is cut after its attention or recurrence. The rest of it then depends only on
  // the number of rows, and so is compiled once for all contexts. Decoding is so short that
  // launches would hold it up, so there several layers are one program.
  const std::vector<Segment>& segments(bool decodes) const { return decodes ? joined_ : apart_; }

  // Whether anything reads this value once the segment has run.
  bool outlives(graph::ValueId id, Segment segment) const {
    return last_readers_[id] >= std::to_address(segment.end());
  }

 private:
  std::vector<graph::Group> groups_;
  std::vector<Segment> apart_;
  std::vector<Segment> joined_;
  std::vector<const graph::Group*> last_readers_;  // By value.
};

}  // namespace isoline::backends::pjrt
