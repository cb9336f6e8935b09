#include "engine/scheduler.h"

#include <algorithm>
#include <numeric>

#include "base/arithmetic.h"

namespace isoline::engine {

Scheduler::Scheduler(const backends::Capacity& capacity, size_t max_running)
    : capacity_(capacity), max_running_(max_running), free_blocks_(capacity.blocks) {
  // A stack, so that blocks whose memory is already resident are used again first.
  std::iota(free_blocks_.rbegin(), free_blocks_.rend(), 0);
}

void Scheduler::add(Sequence& sequence) { waiting_.push_back(&sequence); }

void Scheduler::remove(Sequence& sequence) {
  release(sequence);
  if (std::erase(running_, &sequence) == 0) std::erase(waiting_, &sequence);
}

std::span<const Slice> Scheduler::plan() {
  plan_.clear();
  tokens_left_ = capacity_.tokens;
  outputs_left_ = capacity_.outputs;

  // A sequence is admitted only when those before it have finished their prompts, so this order
  // serves all decoding before any prefill.
  for (size_t next = 0; next < running_.size() && has_budget();) {
    if (reserve(*running_[next])) {
      schedule(*running_[next++]);
    } else {
      preempt_newest();
    }
  }
  while (!waiting_.empty() && running_.size() < max_running_ && has_budget() &&
         reserve(*waiting_.front())) {
    running_.push_back(waiting_.front());
    waiting_.pop_front();
    schedule(*running_.back());
  }
  return plan_;
}

// All or nothing, and for the whole prompt: one that could not finish would only be preempted.
bool Scheduler::reserve(Sequence& sequence) {
  const size_t needed = ceil_div(sequence.tokens.size(), backends::kBlockTokens);
  if (needed > sequence.blocks.size() + free_blocks_.size()) return false;
  while (sequence.blocks.size() < needed) {
    sequence.blocks.push_back(free_blocks_.back());
    free_blocks_.pop_back();
  }
  return true;
}

void Scheduler::release(Sequence& sequence) {
  free_blocks_.insert(free_blocks_.end(), sequence.blocks.rbegin(), sequence.blocks.rend());
  sequence.blocks.clear();
  sequence.computed = 0;
}

void Scheduler::preempt_newest() {
  release(*running_.back());
  waiting_.push_front(running_.back());
  running_.pop_back();
  ++preemptions_;
}

void Scheduler::schedule(Sequence& sequence) {
  const size_t first = sequence.computed;
  const size_t first_output = std::max(first, sequence.first_output);
  const size_t end =
      std::min({sequence.tokens.size(), first + tokens_left_, first_output + outputs_left_});
  const Slice slice{&sequence, first, end - first, end - std::min(end, first_output)};
  plan_.push_back(slice);
  tokens_left_ -= slice.length;
  outputs_left_ -= slice.outputs;
  sequence.computed = end;
}

}  // namespace isoline::engine
