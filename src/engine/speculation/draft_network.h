#pragma once

#include "engine/speculation/drafter.h"

namespace isoline::engine {

// A drafter that runs a network once for each draft, for all its sequences together.
class DraftNetwork : public Drafter {
 protected:
  // One sequence that is being drafted for.
  struct Line {
    RequestState* work;
    size_t drafts;    // The most that it can take.
    size_t position;  // Of its first draft, in the network's cache.
    std::span<const backends::BlockId> blocks;
    std::span<const backends::BlockId> state;
  };

  explicit DraftNetwork(loading::Executor& executor) : executor_(executor) {}

  // Runs `step_`, which has an output for each line, and then drafts for the lines.
  void draft_from_step(std::vector<Line> lines);

  loading::Executor& executor_;
  backends::Step step_;
};

}  // namespace isoline::engine
