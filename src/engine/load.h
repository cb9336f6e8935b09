#pragma once

#include <algorithm>
#include <array>
#include <set>
#include <string>

#include "engine/speculation/speculator.h"

namespace isoline::engine {

// What an engine has done since it started.
struct Totals {
  // The bounds of vLLM's histogram of the tokens in a step.
  static constexpr std::array<size_t, 13> kStepSizes{1,   8,    16,   32,   64,   128,  256,
                                                     512, 1024, 2048, 4096, 8192, 16384};

  size_t preemptions = 0;
  size_t encoder_queries = 0;
  size_t encoder_hits = 0;
  size_t inputs_encoded = 0;
  size_t not_finite = 0;  // Sequences that ended for such logits.
  DraftCounts drafts;
  std::array<size_t, kStepSizes.size() + 1> steps{};  // By their size.
  size_t step_tokens = 0;

  void count_step(size_t tokens) {
    ++steps[std::ranges::lower_bound(kStepSizes, tokens) - kStepSizes.begin()];
    step_tokens += tokens;
  }
};

struct Load {
  size_t running = 0;
  size_t waiting = 0;
  size_t prompt_tokens = 0;  // Of the requests that have had no update yet.
  size_t blocks_held = 0;
  std::set<std::string> running_adapters;
  std::set<std::string> waiting_adapters;
  Totals totals;
  size_t restarts = 0;  // Of the engines. Their totals then start from zero.

  size_t in_flight() const { return running + waiting; }
};

}  // namespace isoline::engine
