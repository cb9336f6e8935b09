#pragma once

#include <set>
#include <span>
#include <vector>

#include "backends/interface/backend.h"
#include "engine/block_pool.h"

namespace isoline::engine {

// All that the scheduler knows of a request.
struct Sequence {
  std::vector<TokenId> tokens;  // The prompt, then the output so far.
  size_t computed = 0;          // How many of them are in the cache.
  size_t first_output = 0;      // Logits are wanted from this position on.
  std::vector<backends::BlockId> blocks;
  int64_t priority = 0;  // The lowest goes first.
  Digest scope{};        // Only sequences of one scope share blocks.

  // The scheduler keeps these.
  uint64_t ticket = 0;
  std::optional<size_t> reused;  // Tokens that it found in the cache when it first ran.
  std::vector<Digest> prefixes;  // For each block, of all that comes before it.
};

// The part of a sequence that a step computes.
struct Slice {
  Sequence* sequence;
  size_t first_position;
  size_t length;
  size_t outputs;  // Logits are computed for this many of its last tokens.
};

struct SchedulingRules {
  // Cached prefixes are reused in multiples of this many tokens. None to reuse nothing.
  std::optional<size_t> reuse_unit;
};

// Decides what each step computes: by priority and then by arrival, with long prompts cut into
// chunks that share their steps with decoding. When the cache runs out, the last sequence in that
// order gives up its blocks and is computed again later, which gives the same bits.
class Scheduler {
 public:
  Scheduler(const backends::Capacity& capacity, size_t max_running, SchedulingRules rules = {});

  // The sequence must stay in place until it is removed, and never outgrow the whole cache.
  void add(Sequence& sequence);
  void remove(Sequence& sequence);

  // Plans a step, and counts its tokens as computed. Every sequence must have a token to compute.
  // The plan is empty only if there are no sequences.
  std::span<const Slice> plan();
  // To be made before the planned step runs.
  std::span<const backends::BlockCopy> copies() const { return copies_; }
  // The planned step has run, so others may reuse what it computed.
  void commit();
  void forget_prefixes() { pool_.forget_contents(); }

  size_t free_blocks() const { return pool_.available(); }
  size_t preemptions() const { return preemptions_; }
  size_t running() const { return running_.size(); }
  size_t waiting() const { return waiting_.size(); }

 private:
  struct ByTurn {
    bool operator()(const Sequence* a, const Sequence* b) const {
      return std::pair(a->priority, a->ticket) < std::pair(b->priority, b->ticket);
    }
  };
  using Queue = std::set<Sequence*, ByTurn>;

  // Whole blocks are shared. A block that is wanted only in part is copied, as its taker will
  // write to it.
  struct Prefix {
    std::vector<backends::BlockId> shared;
    backends::BlockId partial = 0;
    size_t tokens = 0;
  };

  bool has_budget() const { return tokens_left_ > 0 && outputs_left_ > 0; }
  void admit_waiting();
  Prefix find_prefix(Sequence& sequence) const;
  bool longer_prefix_is_planned(const Sequence& sequence, size_t found) const;
  bool start(Sequence& sequence, const Prefix& prefix);
  bool reserve(Sequence& sequence);
  void publish(Sequence& sequence, size_t block);
  void release(Sequence& sequence);
  void preempt_last();
  void schedule(Sequence& sequence);

  backends::Capacity capacity_;
  size_t max_running_;
  SchedulingRules rules_;
  Queue waiting_;
  Queue running_;
  BlockPool pool_;
  uint64_t tickets_ = 0;
  size_t preemptions_ = 0;

  std::vector<Slice> plan_;
  std::vector<backends::BlockCopy> copies_;
  bool committed_ = true;
  size_t tokens_left_ = 0;
  size_t outputs_left_ = 0;
};

}  // namespace isoline::engine
