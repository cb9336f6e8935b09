#pragma once

#include <span>

#include "engine/load.h"

namespace isoline::engine {

// Gives each sequence to the replica with the least to do before its first token: the prompts that
// wait there, the sequences that run, and the part of its own prompt that is not cached.
class Balancer {
 public:
  // In tokens, by replica. None for one that is not to be chosen.
  using Backlogs = std::vector<std::optional<size_t>>;

  Balancer(size_t replicas, size_t cache_blocks);

  static size_t backlog_of(const Load& load) {
    return load.prompt_tokens + load.in_flight() * kTokensPerSequence;
  }
  // Adds the sequence to its replica's backlog.
  size_t choose(Sequence& sequence, Backlogs& backlogs);

 private:
  // What a sequence in flight is taken to cost. So a shared prefix of 4,096 tokens draws 16 more
  // sequences to its replica than the others have, and then one of them computes it too.
  static constexpr size_t kTokensPerSequence = 256;

  size_t cached_blocks(size_t replica, std::span<const uint64_t> prefixes) const;

  // For each replica, a guess at its cache: the prefixes that it was given, each overwriting
  // whichever had its slot.
  std::vector<std::vector<uint64_t>> seen_;
  size_t first_ = 0;  // Of those that tie, each comes first in turn.
};

}  // namespace isoline::engine
