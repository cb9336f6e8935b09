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

  explicit DraftNetwork(Runtime& runtime)
      : runtime_(runtime),
        network_(*runtime.draft()),
        samplers_(runtime.pool().size(), Sampler(backends::cpu::select_kernels())) {}

  // `step_` has just given these logits: a row for each line.
  void draft_from(MatrixView logits, std::vector<Line> lines);

  Runtime& runtime_;
  backends::Backend& network_;
  backends::Step step_;

 private:
  std::vector<Sampler> samplers_;  // By thread.
};

}  // namespace isoline::engine
