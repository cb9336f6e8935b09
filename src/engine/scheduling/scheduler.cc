#include "engine/scheduling/scheduler.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace isoline::engine {
namespace {

constexpr ptrdiff_t kLookahead = 16;  // Waiting sequences.

}  // namespace

Scheduler::Scheduler(const backends::Capacity& capacity, size_t max_running, SchedulingRules rules)
    : capacity_(capacity),
      max_running_(max_running),
      rules_(std::move(rules)),
      blocks_(capacity, rules_.reuse_unit),
      turns_(rules_.max_adapters) {}

void Scheduler::add(Sequence& sequence) {
  sequence.ticket = tickets_++;
  waiting_.insert(&sequence);
}

void Scheduler::remove(Sequence& sequence) {
  if (committed_) blocks_.publish_end(sequence);
  blocks_.release(sequence);
  if (running_.erase(&sequence) == 0) waiting_.erase(&sequence);
}

std::span<const Slice> Scheduler::plan() {
  plan_.clear();
  blocks_.begin_step();
  committed_ = false;
  tokens_left_ = capacity_.tokens;
  outputs_left_ = capacity_.outputs;

  continue_running();
  choose_adapters();
  admit_waiting();
  // Those that the budget kept out may branch off within this step, which cannot be had again.
  for (Sequence* next : waiting_ | std::views::take(blocks_.is_recurrent() ? kLookahead : 0)) {
    wait_for_longer_prefix(*next, 0);
  }
  committed_ = plan_.empty() && copies().empty();
  for (const Slice& slice : plan_) blocks_.plan_snapshots(*slice.sequence);
  for (Slice& slice : plan_) add_drafts(slice);
  return plan_;
}

// A sequence is admitted only when those before it have finished their prompts, so among equal
// priorities this order serves decoding before prefill.
void Scheduler::continue_running() {
  for (auto next = running_.begin(); next != running_.end() && has_budget();) {
    if (blocks_.reserve(**next)) {
      schedule(**next++);
      continue;
    }
    if (std::next(next) == running_.end()) next = running_.end();
    preempt_last();
  }
}

void Scheduler::preempt_last() {
  const auto last = std::prev(running_.end());
  blocks_.publish_end(**last);
  blocks_.release(**last);
  waiting_.insert(running_.extract(last));
  ++preemptions_;
}

void Scheduler::choose_adapters() {
  if (!rules_.keep_ready) return;
  ready_ = turns_.assign(running_, waiting_, tickets_);
  rules_.keep_ready(ready_);
}

bool Scheduler::has_its_adapter(const Sequence& sequence) const {
  return sequence.adapter == kBaseModel ||
         (turns_.admits(sequence) && std::ranges::count(ready_, sequence.adapter) > 0);
}

void Scheduler::admit_waiting() {
  size_t deferred = 0;  // They keep their places.
  for (auto next = waiting_.begin();
       next != waiting_.end() && running_.size() + deferred < max_running_ && has_budget();) {
    Sequence& sequence = **next;
    if (!has_its_adapter(sequence)) {
      ++next;
      continue;
    }
    const BlockManager::Prefix prefix = blocks_.find_prefix(sequence);
    if (wait_for_longer_prefix(sequence, prefix.tokens)) {
      ++deferred;
      ++next;
    } else if (blocks_.start(sequence, prefix)) {
      running_.insert(waiting_.extract(next++));
      schedule(sequence);
    } else {
      break;
    }
  }
}

// Of requests that arrive together, the first computes their common prefix while the rest wait.
bool Scheduler::wait_for_longer_prefix(Sequence& sequence, size_t found) const {
  if (!rules_.reuse_unit) return false;
  const size_t worthwhile = found + std::max<size_t>(*rules_.reuse_unit, 2);
  // `other` has yet to compute its tokens from `first` on.
  const auto will_help = [&](Sequence& other, size_t first) {
    return blocks_.promise_prefix(sequence, other, std::max(worthwhile, first + 1));
  };
  const auto is_planned = [&](const Slice& slice) {
    return slice.length > 1 && slice.sequence->computed >= worthwhile &&
           will_help(*slice.sequence, slice.first_position);
  };
  const auto awaits_picture = [&](Sequence* other) {
    return other->has_pictures() && other->computed < other->first_output &&
           will_help(*other, other->computed);
  };
  return std::ranges::any_of(plan_, is_planned) || std::ranges::any_of(running_, awaits_picture);
}

void Scheduler::schedule(Sequence& sequence) {
  const size_t first = sequence.computed;
  if (first == sequence.tokens.size()) return;
  const size_t first_output = std::max(first, sequence.first_output);
  size_t end =
      std::min({sequence.tokens.size(), first + tokens_left_, first_output + outputs_left_});
  if (sequence.has_pictures()) {
    // While it waited for a picture, later sequences began to decode. Each keeps its token.
    const size_t others = std::min(running_.size() - plan_.size(), tokens_left_) - 1;
    end = rules_.ready_until(sequence, std::min(end, first + tokens_left_ - others));
    if (end == first) return;
  }
  const Slice slice{&sequence, first, end - first, end - std::min(end, first_output)};
  plan_.push_back(slice);
  tokens_left_ -= slice.length;
  outputs_left_ -= slice.outputs;
  sequence.computed = end;
}

// Drafts take only what the tokens have left, and preempt nobody.
void Scheduler::add_drafts(Slice& slice) {
  Sequence& sequence = *slice.sequence;
  if (sequence.computed < sequence.tokens.size()) return;
  slice.drafts = blocks_.reserve_drafts(
      sequence, std::min({sequence.drafts.size(), tokens_left_, outputs_left_}));
  slice.length += slice.drafts;
  slice.outputs += slice.drafts;
  tokens_left_ -= slice.drafts;
  outputs_left_ -= slice.drafts;
}

void Scheduler::commit() {
  committed_ = true;
  for (const Slice& slice : plan_) blocks_.commit(slice);
}

void Scheduler::settle_drafts() {
  for (const Slice& slice : plan_) blocks_.settle_drafts(slice);
}

}  // namespace isoline::engine
