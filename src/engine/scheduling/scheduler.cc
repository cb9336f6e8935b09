#include "engine/scheduling/scheduler.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace isoline::engine {
namespace {

constexpr ptrdiff_t kLookahead = 16;  // Waiting sequences.
// Preemption wastes work, so a request is left alone until it has one in this many of the running.
constexpr size_t kTolerableShare = 8;

// Gives each sequence in turn the number of its request's that came before it.
class RankCounter {
 public:
  void set(uint64_t request, size_t count) { counts_[request] = count; }
  size_t next(const Sequence& sequence) {
    return sequence.request == 0 ? 0 : counts_[sequence.request]++;
  }

 private:
  std::map<uint64_t, size_t> counts_;
};

}  // namespace

Scheduler::Scheduler(const backends::Capacity& capacity, size_t max_running, SchedulingRules rules)
    : capacity_(capacity),
      max_running_(std::min({max_running, capacity.tokens, capacity.outputs})),
      rules_(std::move(rules)),
      blocks_(capacity, rules_.reuse_unit),
      turns_(rules_.max_adapters),
      budget_(capacity) {}

void Scheduler::add(Sequence& sequence) {
  sequence.ticket = tickets_++;
  waiting_.insert(&sequence);
}

void Scheduler::remove(Sequence& sequence) {
  if (committed_) blocks_.publish_end(sequence);
  blocks_.release(sequence);
  if (waiting_.erase(&sequence) == 0) stop_running(sequence);
}

std::span<const ScheduledSeq> Scheduler::plan() {
  blocks_.begin_step();
  budget_.clear();
  started_.clear();
  committed_ = false;

  reserve_running();
  for (RankCounter ranks; Sequence * sequence : running_) claim(*sequence, ranks.next(*sequence));
  choose_adapters();
  admit_waiting();
  // Snapshot the recurrent state where a waiting sequence's prefix diverges: it cannot be rewound.
  for (Sequence* next : waiting_ | std::views::take(blocks_.is_recurrent() ? kLookahead : 0)) {
    wait_for_longer_prefix(*next, 0);
  }

  plan_ = budget_.divide();
  committed_ = plan_.empty() && copies().empty();
  for (const ScheduledSeq& scheduled : plan_) {
    scheduled.sequence->computed += scheduled.length;
    blocks_.plan_snapshots(*scheduled.sequence);
  }
  add_drafts();
  return plan_;
}

void Scheduler::reserve_running() {
  for (Sequence* sequence : running_) blocks_.release_passed(*sequence);
  for (Sequence* sequence : std::vector(running_.begin(), running_.end())) {
    while (!sequence->block_table.empty() && !blocks_.reserve(*sequence)) {
      Sequence& last = **running_.rbegin();
      Sequence* surplus = find_surplus(last, 0);
      preempt(surplus != nullptr ? *surplus : last);
    }
  }
}

// The newest sequence of the request with the most running, if that should yield to the claimant.
Sequence* Scheduler::find_surplus(const Sequence& claimant, size_t its_rank) const {
  Sequence* surplus = nullptr;
  size_t most = std::max(its_rank + 1, running_.size() / kTolerableShare);
  for (const auto& [request, own] : running_by_request_) {
    Sequence* newest = *own.rbegin();
    if (own.size() <= most || newest->priority < claimant.priority || started_.contains(newest))
      continue;
    surplus = newest;
    most = own.size();
  }
  return surplus;
}

bool Scheduler::take_surplus(const Candidate& candidate) {
  Sequence* surplus = find_surplus(*candidate.sequence, candidate.rank);
  if (surplus != nullptr) preempt(*surplus);
  return surplus != nullptr;
}

void Scheduler::preempt(Sequence& sequence) {
  budget_.withdraw(sequence);
  blocks_.publish_end(sequence);
  blocks_.release(sequence);
  stop_running(sequence);
  waiting_.insert(&sequence);
  ++sequence.preemptions;
  ++preemptions_;
}

void Scheduler::stop_running(Sequence& sequence) {
  running_.erase(&sequence);
  const auto own = running_by_request_.find(sequence.request);
  if (own == running_by_request_.end()) return;
  own->second.erase(&sequence);
  if (own->second.empty()) running_by_request_.erase(own);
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

std::vector<Scheduler::Candidate> Scheduler::line_up() const {
  RankCounter ranks;
  for (const auto& [request, own] : running_by_request_) ranks.set(request, own.size());
  std::vector<Candidate> line;
  for (Sequence* sequence : waiting_) {
    if (has_its_adapter(*sequence) && !sequence->awaits_samples)
      line.push_back({sequence, ranks.next(*sequence)});
  }
  std::ranges::stable_sort(line, {}, [](const Candidate& candidate) {
    return std::pair(candidate.sequence->priority, candidate.rank);
  });
  return line;
}

void Scheduler::admit_waiting() {
  size_t deferred = 0;  // They keep their places.
  const Sequence* last_deferred = nullptr;
  for (const Candidate& candidate : line_up()) {
    Sequence& sequence = *candidate.sequence;
    if (running_.size() + deferred >= max_running_ &&
        (deferred >= max_running_ || find_surplus(sequence, candidate.rank) == nullptr)) {
      break;
    }
    // A request's choices have one prompt, and looking up a long one is not free.
    if (last_deferred != nullptr && last_deferred->request == sequence.request &&
        sequence.request != 0 && last_deferred->tokens == sequence.tokens) {
      ++deferred;
      continue;
    }
    BlockManager::Prefix prefix = blocks_.find_prefix(sequence);
    if (!budget_.has_room_for(sequence, candidate.rank, prefix.tokens) ||
        wait_for_longer_prefix(sequence, prefix.tokens) ||
        (rules_.awaits_load && rules_.awaits_load(sequence, prefix.tokens))) {
      ++deferred;
      last_deferred = &sequence;
    } else if (!start(candidate, std::move(prefix))) {
      break;
    }
  }
}

bool Scheduler::start(const Candidate& candidate, BlockManager::Prefix prefix) {
  Sequence& sequence = *candidate.sequence;
  while (running_.size() == max_running_ || !blocks_.start(sequence, prefix)) {
    if (!take_surplus(candidate)) return false;
    prefix = blocks_.find_prefix(sequence);
  }
  running_.insert(waiting_.extract(&sequence));
  if (sequence.request != 0) running_by_request_[sequence.request].insert(&sequence);
  started_.insert(&sequence);
  claim(sequence, candidate.rank);
  return true;
}

// Of requests that arrive together, the first computes their common prefix while the rest wait.
bool Scheduler::wait_for_longer_prefix(Sequence& sequence, size_t found) const {
  if (!rules_.reuse_unit) return false;
  const size_t worthwhile = found + std::max<size_t>(*rules_.reuse_unit, 2);
  return std::ranges::any_of(running_, [&](Sequence* other) {
    return other->computed + 1 < other->tokens.size() &&
           blocks_.promise_prefix(sequence, *other, std::max(worthwhile, other->computed + 1));
  });
}

void Scheduler::claim(Sequence& sequence, size_t rank) {
  const bool is_alone = running_.size() + waiting_.size() == 1;
  const size_t most = std::min(capacity_.tokens, is_alone ? SIZE_MAX : rules_.longest_chunk);
  const size_t end =
      sequence.image_around(std::min(sequence.length(), sequence.computed + most)).end();
  budget_.claim(sequence, rank, sequence.is_multimodal() ? rules_.ready_until(sequence, end) : end);
}

// Drafts take only what the tokens have left, and preempt nobody.
void Scheduler::add_drafts() {
  size_t tokens_left = capacity_.tokens;
  size_t outputs_left = capacity_.outputs;
  for (const ScheduledSeq& scheduled : plan_) {
    tokens_left -= scheduled.length;
    outputs_left -= scheduled.outputs;
  }
  for (ScheduledSeq& scheduled : plan_) {
    Sequence& sequence = *scheduled.sequence;
    if (sequence.computed < sequence.tokens.size() || sequence.pending_sample) continue;
    scheduled.drafts = blocks_.reserve_drafts(
        sequence, std::min({sequence.drafts.size(), tokens_left, outputs_left}));
    scheduled.length += scheduled.drafts;
    scheduled.outputs += scheduled.drafts;
    tokens_left -= scheduled.drafts;
    outputs_left -= scheduled.drafts;
  }
}

void Scheduler::commit() {
  committed_ = true;
  for (const ScheduledSeq& scheduled : plan_) {
    Sequence& sequence = *scheduled.sequence;
    // A sequence whose sampling failed never got its pending token, so its blocks hold nothing
    // true.
    sequence.computed > sequence.tokens.size() ? blocks_.release(sequence)
                                               : blocks_.commit(scheduled);
  }
}

void Scheduler::settle_drafts() {
  for (const ScheduledSeq& scheduled : plan_) blocks_.settle_drafts(scheduled);
}

}  // namespace isoline::engine
