#pragma once

#include <memory>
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
  std::vector<TokenId> tokens;                 // The prompt, then the output so far.
  size_t computed = 0;                         // How many of them are in the cache.
  size_t first_output = 0;                     // Logits are wanted from this position on.
  std::vector<backends::BlockId> block_table;  // See Chunk::block_table. Empty unless it runs.
  int64_t priority = 0;                        // The lowest goes first.
  uint64_t request = 0;      // Shared by the choices and prompts of one request; else 0.
  Digest cache_namespace{};  // Only sequences in one namespace share blocks.
  AdapterId adapter = kBaseModel;
  std::vector<std::pair<Range, Digest>> encoder_digests;  // Of its encoder inputs, by position.
  // If it has encoder inputs, what the prefix cache knows it by: its tokens, with a stand-in for
  // each encoder input's. cache_tokens_of adds those that are generated.
  std::vector<TokenId> cache_tokens;
  std::vector<Range> whole_images;  // If its tokens see all of their image, no step may end in one.
  std::vector<TokenId> drafts;      // Guesses at the next tokens, to be computed if there is room.

  // While a step that has outputs of this sequence is in flight. If the next token is among them,
  // the step after it can be planned without knowing that token.
  bool awaits_samples = false;
  std::optional<size_t> pending_sample;

  size_t offloaded = 0;               // Tokens of its start that a BlockStore has.
  std::optional<size_t> before_load;  // Tokens that the cache had before those were loaded.
  // For a prefill whose decoding is left to another server. Each of its saves holds a copy.
  std::shared_ptr<void> hand_over;

  // The scheduler and its block manager keep these.
  uint64_t ticket = 0;
  size_t preemptions = 0;
  std::optional<size_t> reused;          // Tokens that it found in the cache when it first ran.
  std::vector<Digest> prefixes;          // For each block, of all that comes before it.
  std::vector<backends::BlockId> state;  // The recurrent state, if the model has one.
  std::vector<backends::BlockId> draft_state;  // The state after the unverified drafts.
  std::set<size_t> checkpoint_positions;       // Lengths at which to snapshot the state.
  std::vector<backends::Snapshot> snapshots;   // The snapshots that the planned step will take.

  size_t length() const { return tokens.size() + (pending_sample ? 1 : 0); }
  std::pair<int64_t, uint64_t> turn() const { return {priority, ticket}; }
  bool is_multimodal() const { return !cache_tokens.empty(); }
  // Forgets what only one engine knew of it, once that has freed its blocks.
  void leave_engine() {
    cache_tokens.clear();
    whole_images.clear();
    drafts.clear();
    awaits_samples = false;
    pending_sample.reset();
  }
  // The image that a step would cut if it ended here; else no tokens, at that position.
  Range image_around(size_t end) const {
    for (const Range image : whole_images) {
      if (image.first < end && end < image.end()) return image;
    }
    return {end, 0};
  }
};

// The part of a sequence that a step computes.
struct ScheduledSeq {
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
