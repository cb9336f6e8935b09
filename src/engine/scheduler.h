#pragma once

#include <deque>
#include <span>
#include <vector>

#include "backends/interface/backend.h"

namespace isoline::engine {

// All that the scheduler knows of a request.
struct Sequence {
  std::vector<TokenId> tokens;  // The prompt, then the output so far.
  size_t computed = 0;          // How many of them are in the cache.
  size_t first_output = 0;      // Logits are wanted from this position on.
  std::vector<backends::BlockId> blocks;
};

// The part of a sequence that a step computes.
struct Slice {
  Sequence* sequence;
  size_t first_position;
  size_t length;
  size_t outputs;  // Logits are computed for this many of its last tokens.
};

// Decides what each step computes: first come, first served, with long prompts cut into chunks that
// share their steps with decoding. When the cache runs out, the newest sequence gives up its blocks
// and is computed again later, which gives the same bits.
class Scheduler {
 public:
  Scheduler(const backends::Capacity& capacity, size_t max_running);

  // The sequence must stay in place until it is removed, and never outgrow the whole cache.
  void add(Sequence& sequence);
  void remove(Sequence& sequence);

  // Plans a step, and counts its tokens as computed. Every sequence must have a token to compute.
  // The plan is empty only if there are no sequences.
  std::span<const Slice> plan();

  size_t free_blocks() const { return free_blocks_.size(); }
  size_t preemptions() const { return preemptions_; }

 private:
  bool has_budget() const { return tokens_left_ > 0 && outputs_left_ > 0; }
  bool reserve(Sequence& sequence);
  void release(Sequence& sequence);
  void preempt_newest();
  void schedule(Sequence& sequence);

  backends::Capacity capacity_;
  size_t max_running_;
  std::deque<Sequence*> waiting_;
  std::vector<Sequence*> running_;  // Oldest first.
  std::vector<backends::BlockId> free_blocks_;
  size_t preemptions_ = 0;

  std::vector<Slice> plan_;
  size_t tokens_left_ = 0;
  size_t outputs_left_ = 0;
};

}  // namespace isoline::engine
