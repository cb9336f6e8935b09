#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "backends/interface/step.h"
#include "base/digest.h"

namespace isoline::engine {

using AdapterId = uint64_t;
inline constexpr AdapterId kBaseModel = 0;

// All that the scheduler knows of a request.
struct Sequence {
  std::vector<TokenId> tokens;  // The prompt, then the output so far.
  size_t computed = 0;          // How many of them are in the cache.
  size_t first_output = 0;      // Logits are wanted from this position on.
  std::vector<backends::BlockId> blocks;
  int64_t priority = 0;  // The lowest goes first.
  uint64_t request = 0;  // Shared by the choices and prompts of one request; 0 if it is alone.
  Digest scope{};        // Only sequences of one scope share blocks.
  AdapterId adapter = kBaseModel;
  // If it has pictures, what the prefix cache knows it by: its tokens, with a stand-in for each
  // picture's. The scheduler adds those that are generated.
  std::vector<TokenId> keys;
  std::vector<TokenId> drafts;  // Guesses at the next tokens, to be computed if there is room.

  // The scheduler and its block manager keep these.
  uint64_t ticket = 0;
  std::optional<size_t> reused;          // Tokens that it found in the cache when it first ran.
  std::vector<Digest> prefixes;          // For each block, of all that comes before it.
  std::vector<backends::BlockId> state;  // If the model has a recurrent one.
  std::vector<backends::BlockId> ahead;  // That after its drafts, until they are settled.
  std::set<size_t> landmarks;            // Lengths at which that is worth keeping.
  std::vector<backends::Snapshot> snapshots;  // Those that the planned step will take.

  std::pair<int64_t, uint64_t> turn() const { return {priority, ticket}; }
  bool has_pictures() const { return !keys.empty(); }
};

// The part of a sequence that a step computes.
struct Slice {
  Sequence* sequence;
  size_t first_position;
  size_t length;
  size_t outputs;     // Logits are computed for this many of its last tokens.
  size_t drafts = 0;  // This many of those are the sequence's drafts.

  size_t end_of_tokens() const { return first_position + length - drafts; }
};

// Sequences that cannot go on, each with the reason.
using Failures = std::vector<std::pair<Sequence*, std::string>>;

struct ByTurn {
  bool operator()(const Sequence* a, const Sequence* b) const { return a->turn() < b->turn(); }
};
using Queue = std::set<Sequence*, ByTurn>;

}  // namespace isoline::engine
