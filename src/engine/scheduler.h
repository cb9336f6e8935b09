#pragma once

#include <functional>
#include <span>
#include <vector>

#include "backends/interface/backend.h"
#include "engine/adapter_turns.h"
#include "engine/block_pool.h"

namespace isoline::engine {

// The part of a sequence that a step computes.
struct Slice {
  Sequence* sequence;
  size_t first_position;
  size_t length;
  size_t outputs;     // Logits are computed for this many of its last tokens.
  size_t drafts = 0;  // This many of those are the sequence's drafts.

  size_t end_of_tokens() const { return first_position + length - drafts; }
};

struct SchedulingRules {
  // Cached prefixes are reused in multiples of this many tokens. None to reuse nothing.
  std::optional<size_t> reuse_unit;
  size_t max_adapters = 1;  // In one step.
  // Is told which adapters have their turn, and leaves in the list those that are ready to run.
  std::function<void(std::vector<AdapterId>&)> keep_ready;
  // For a sequence with pictures: how far towards `end` it can be computed, until more are encoded.
  std::function<size_t(const Sequence&, size_t end)> ready_until;
};

// Decides what each step computes: by priority and then by arrival, with long prompts cut into
// chunks that share their steps with decoding. When the cache runs out, the last sequence in that
// order gives up its blocks and is computed again later, which gives the same bits.
//
// A recurrent state cannot be rewound, so with one a prefix is reused only as far as a snapshot.
// Those are taken where a sequence stops, near the end of its prompt, and where prompts part ways.
// One more is taken before drafts. If any is wrong, those that were right are computed again.
class Scheduler {
 public:
  Scheduler(const backends::Capacity& capacity, size_t max_running, SchedulingRules rules = {});

  // The sequence must stay in place until it is removed, and never outgrow the whole cache.
  void add(Sequence& sequence);
  void remove(Sequence& sequence);

  // Plans a step, and counts its tokens as computed, but not its drafts. The plan is empty only if
  // no sequence has a token to compute, or all that have wait for adapters or pictures.
  std::span<const Slice> plan();
  // To be made before the planned step runs.
  std::span<const backends::BlockCopy> copies() const { return copies_; }
  // The planned step has run, so others may reuse what it computed.
  void commit();
  // After that, and before any sequence is removed: drops the drafts, and counts as computed those
  // that the sequence has since taken and gone beyond.
  void settle_drafts();
  void forget_prefixes() { pool_.forget_contents(); }

  size_t free_blocks() const { return pool_.available(); }
  size_t preemptions() const { return preemptions_; }
  size_t running() const { return running_.size(); }
  size_t waiting() const { return waiting_.size(); }

 private:
  // Whole blocks are shared. A block that is wanted only in part is copied, as its taker will
  // write to it.
  struct Prefix {
    std::vector<backends::BlockId> shared;
    backends::BlockId partial = 0;
    size_t tokens = 0;
    std::vector<backends::BlockId> state;
    size_t common = 0;  // The tokens that are in the cache, with or without a state after them.
  };

  bool has_budget() const { return tokens_left_ > 0 && outputs_left_ > 0; }
  bool is_recurrent() const { return capacity_.state_blocks > 0; }
  // A state may follow any token, and is of no use without the keys and values up to there.
  size_t matching_unit() const { return is_recurrent() ? 1 : *rules_.reuse_unit; }
  void choose_adapters();
  void admit_waiting();
  Prefix find_prefix(Sequence& sequence) const;
  void shorten_to_state(Sequence& sequence, Prefix& prefix) const;
  bool wait_for_longer_prefix(Sequence& sequence, size_t found) const;
  bool start(Sequence& sequence, const Prefix& prefix);
  void start_state(Sequence& sequence, const Prefix& prefix);
  std::vector<backends::BlockId> allocate_state();
  void plan_snapshots(const Slice& slice);
  void publish_state(Sequence& sequence, size_t length, std::span<const backends::BlockId> blocks);
  void publish_end(Sequence& sequence);
  void release(std::vector<backends::BlockId>& blocks);
  bool reserve(Sequence& sequence, size_t drafts = 0);
  void publish(Sequence& sequence, size_t block);
  void release(Sequence& sequence);
  void preempt_last();
  void schedule(Sequence& sequence);
  void add_drafts(Slice& slice);

  backends::Capacity capacity_;
  size_t max_running_;
  SchedulingRules rules_;
  Queue waiting_;
  Queue running_;
  BlockPool pool_;
  AdapterTurns turns_;
  std::vector<AdapterId> ready_;
  uint64_t tickets_ = 0;
  size_t preemptions_ = 0;

  std::vector<Slice> plan_;
  std::vector<backends::BlockCopy> copies_;
  bool committed_ = true;
  size_t tokens_left_ = 0;
  size_t outputs_left_ = 0;
};

}  // namespace isoline::engine
