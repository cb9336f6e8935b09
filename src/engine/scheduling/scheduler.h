#pragma once

#include <functional>
#include <map>
#include <span>
#include <vector>

#include "backends/interface/backend.h"
#include "engine/scheduling/adapter_turns.h"
#include "engine/scheduling/block_manager.h"
#include "engine/scheduling/step_budget.h"

namespace isoline::engine {

struct SchedulingRules {
  // Cached prefixes are reused in multiples of this many tokens. None to reuse nothing.
  std::optional<size_t> reuse_unit;
  size_t max_adapters = 1;  // In one step.
  // Is told which adapters have their turn, and leaves in the list those that are ready to run.
  std::function<void(std::vector<AdapterId>&)> keep_ready;
  // For a sequence with encoder inputs: how far towards `end` it can be computed, until more are
  // encoded.
  std::function<size_t(const Sequence&, size_t end)> ready_until;
  // Whether a sequence that could start, with so many tokens cached, waits for more to be loaded.
  std::function<bool(Sequence&, size_t cached)> awaits_load;
  size_t longest_chunk = SIZE_MAX;  // Of one prompt, while there are other sequences.
};

// Decides which sequences run; StepBudget then cuts their prompts into chunks that share steps with
// decoding. They start by priority, then from the request with the fewest running, then by arrival.
// When the cache runs out, one gives up its blocks and is computed again later, which gives the
// same bits. That is the newest, unless one request has far more than its share.
class Scheduler {
 public:
  Scheduler(const backends::Capacity& capacity, size_t max_running, SchedulingRules rules = {});

  // The sequence must stay in place until it is removed, and never outgrow the whole cache.
  void add(Sequence& sequence);
  void remove(Sequence& sequence);

  // Plans a step, and counts its tokens as computed, but not its drafts. The plan is empty only if
  // no sequence has a token to compute, or all that have wait for adapters or encoder inputs.
  std::span<const ScheduledSeq> plan();
  // To be made before the planned step runs.
  std::span<const backends::BlockCopy> copies() const { return blocks_.copies(); }
  // The planned step has been submitted, and its pending tokens have come. Later steps may reuse
  // what it computes; if it fails after all, forget the prefixes.
  void commit();
  // After that, and before any sequence is removed: drops the drafts, and counts as computed those
  // that the sequence has since taken and gone beyond.
  void settle_drafts();
  void forget_prefixes() { blocks_.forget_prefixes(); }

  BlockManager& blocks() { return blocks_; }
  size_t free_blocks() const { return blocks_.available(); }
  size_t preemptions() const { return preemptions_; }
  size_t running() const { return running_.size(); }
  size_t waiting() const { return waiting_.size(); }

 private:
  struct Candidate {
    Sequence* sequence;
    size_t rank;  // How many of its request's are running, or wait before it.
  };

  void reserve_running();
  Sequence* find_surplus(const Sequence& claimant, size_t its_rank) const;
  bool take_surplus(const Candidate& candidate);
  void preempt(Sequence& sequence);
  void stop_running(Sequence& sequence);
  void choose_adapters();
  bool has_its_adapter(const Sequence& sequence) const;
  std::vector<Candidate> line_up() const;
  void admit_waiting();
  bool start(const Candidate& candidate, BlockManager::Prefix prefix);
  bool wait_for_longer_prefix(Sequence& sequence, size_t found) const;
  void claim(Sequence& sequence, size_t rank);
  void add_drafts();

  backends::Capacity capacity_;
  size_t max_running_;
  SchedulingRules rules_;
  Queue waiting_;
  Queue running_;
  std::map<uint64_t, Queue> running_by_request_;
  BlockManager blocks_;
  AdapterTurns turns_;
  std::vector<AdapterId> ready_;
  uint64_t tickets_ = 0;
  size_t preemptions_ = 0;

  StepBudget budget_;
  Queue started_;  // By the plan that is being made.
  std::vector<ScheduledSeq> plan_;
  bool committed_ = true;
};

}  // namespace isoline::engine
