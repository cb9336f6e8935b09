#include "engine/scheduler.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/arithmetic.h"

namespace isoline::engine {
namespace {

using backends::kBlockTokens;

// A chat template ends a prompt with a few tokens, such as <think>, that it leaves out when the
// turn becomes history.
constexpr size_t kTemplateTail = 8;
constexpr ptrdiff_t kLookahead = 16;  // Waiting sequences.

std::span<const TokenId> keys_of(Sequence& sequence) {
  std::vector<TokenId>& keys = sequence.keys;
  if (keys.empty()) return sequence.tokens;
  keys.insert(keys.end(), sequence.tokens.begin() + std::ssize(keys), sequence.tokens.end());
  return keys;
}

std::span<const TokenId> tokens_of_block(Sequence& sequence, size_t block, size_t end) {
  const size_t first = block * kBlockTokens;
  return keys_of(sequence).subspan(first, std::min(kBlockTokens, end - first));
}

const Digest& digest_before(Sequence& sequence, size_t block) {
  std::vector<Digest>& prefixes = sequence.prefixes;
  if (prefixes.empty()) prefixes.push_back(sequence.scope);
  while (prefixes.size() <= block) {
    const auto tokens = tokens_of_block(sequence, prefixes.size() - 1, sequence.tokens.size());
    prefixes.push_back(Hasher().add(prefixes.back()).add(std::as_bytes(tokens)).finish());
  }
  return prefixes[block];
}

size_t round_down(size_t count, size_t unit) { return count / unit * unit; }

}  // namespace

Scheduler::Scheduler(const backends::Capacity& capacity, size_t max_running, SchedulingRules rules)
    : capacity_(capacity),
      max_running_(max_running),
      rules_(std::move(rules)),
      pool_(capacity.blocks),
      turns_(rules_.max_adapters) {}

void Scheduler::add(Sequence& sequence) {
  sequence.ticket = tickets_++;
  waiting_.insert(&sequence);
}

void Scheduler::remove(Sequence& sequence) {
  if (committed_) publish_end(sequence);
  release(sequence);
  if (running_.erase(&sequence) == 0) waiting_.erase(&sequence);
}

std::span<const Slice> Scheduler::plan() {
  plan_.clear();
  copies_.clear();
  committed_ = false;
  tokens_left_ = capacity_.tokens;
  outputs_left_ = capacity_.outputs;

  // A sequence is admitted only when those before it have finished their prompts, so among equal
  // priorities this order serves decoding before prefill.
  for (auto next = running_.begin(); next != running_.end() && has_budget();) {
    if (reserve(**next)) {
      schedule(**next++);
      continue;
    }
    if (std::next(next) == running_.end()) next = running_.end();
    preempt_last();
  }
  choose_adapters();
  admit_waiting();
  // Those that the budget kept out may branch off within this step, which cannot be had again.
  for (Sequence* next : waiting_ | std::views::take(is_recurrent() ? kLookahead : 0)) {
    wait_for_longer_prefix(*next, 0);
  }
  committed_ = plan_.empty() && copies_.empty();
  for (const Slice& slice : plan_) plan_snapshots(slice);
  for (Slice& slice : plan_) add_drafts(slice);
  return plan_;
}

void Scheduler::choose_adapters() {
  if (!rules_.keep_ready) return;
  ready_ = turns_.assign(running_, waiting_, tickets_);
  rules_.keep_ready(ready_);
}

void Scheduler::admit_waiting() {
  size_t deferred = 0;  // They keep their places.
  for (auto next = waiting_.begin();
       next != waiting_.end() && running_.size() + deferred < max_running_ && has_budget();) {
    Sequence& sequence = **next;
    if (sequence.adapter != kBaseModel &&
        (!turns_.admits(sequence) || std::ranges::count(ready_, sequence.adapter) == 0)) {
      ++next;
      continue;
    }
    const Prefix prefix = find_prefix(sequence);
    if (wait_for_longer_prefix(sequence, prefix.tokens)) {
      ++deferred;
      ++next;
    } else if (start(sequence, prefix)) {
      running_.insert(waiting_.extract(next++));
      schedule(sequence);
    } else {
      break;
    }
  }
}

// A position whose logits are wanted must be computed, so the prefix ends before it.
Scheduler::Prefix Scheduler::find_prefix(Sequence& sequence) const {
  Prefix prefix;
  if (!rules_.reuse_unit) return prefix;
  const size_t end = round_down(sequence.first_output, matching_unit());
  for (size_t block = 0; prefix.tokens == block * kBlockTokens && prefix.tokens < end; ++block) {
    const BlockPool::Match match =
        pool_.find(digest_before(sequence, block), tokens_of_block(sequence, block, end));
    prefix.shared.push_back(match.block);
    prefix.tokens += match.tokens;
  }
  prefix.common = round_down(prefix.tokens, *rules_.reuse_unit);
  if (is_recurrent()) {
    shorten_to_state(sequence, prefix);
  } else {
    prefix.tokens = prefix.common;
  }
  if (prefix.tokens % kBlockTokens != 0)
    prefix.partial = prefix.shared[prefix.tokens / kBlockTokens];
  prefix.shared.resize(prefix.tokens / kBlockTokens);
  return prefix;
}

void Scheduler::shorten_to_state(Sequence& sequence, Prefix& prefix) const {
  const size_t end = std::exchange(prefix.tokens, 0);
  for (size_t block = ceil_div(end, kBlockTokens); block-- > 0 && prefix.state.empty();) {
    auto [blocks, tokens] =
        pool_.find_state(digest_before(sequence, block), tokens_of_block(sequence, block, end));
    if (tokens > 0) prefix.tokens = block * kBlockTokens + tokens;
    prefix.state = std::move(blocks);
  }
}

// Of requests that arrive together, the first computes their common prefix while the rest wait.
// With a recurrent state, this also marks where that prefix ends for a snapshot.
bool Scheduler::wait_for_longer_prefix(Sequence& sequence, size_t found) const {
  if (!rules_.reuse_unit) return false;
  const size_t worthwhile = found + std::max<size_t>(*rules_.reuse_unit, 2);
  const std::span<const TokenId> wanted = keys_of(sequence).first(sequence.first_output);
  // `other` has yet to compute its tokens from `first` on.
  const auto will_help = [&](Sequence& other, size_t first) {
    if (other.scope != sequence.scope) return false;
    const size_t common = std::ranges::mismatch(wanted, keys_of(other)).in1 - wanted.begin();
    const size_t branch = is_recurrent() ? round_down(common, *rules_.reuse_unit) : common;
    if (branch < worthwhile || branch <= first) return false;
    if (is_recurrent()) other.landmarks.insert(branch);
    return true;
  };
  const auto is_planned = [&](const Slice& slice) {
    return slice.length > 1 && slice.sequence->computed >= worthwhile &&
           will_help(*slice.sequence, slice.first_position);
  };
  const auto awaits_picture = [&](Sequence* other) {
    return !other->keys.empty() && other->computed < other->first_output &&
           will_help(*other, other->computed);
  };
  return std::ranges::any_of(plan_, is_planned) || std::ranges::any_of(running_, awaits_picture);
}

// All or nothing, and for the whole prompt: one that could not finish would only be preempted.
bool Scheduler::start(Sequence& sequence, const Prefix& prefix) {
  const size_t held = std::ranges::count_if(
      prefix.shared, [&](backends::BlockId block) { return pool_.is_held(block); });
  if (capacity_.blocks_for(sequence.tokens.size()) > held + pool_.available()) return false;
  sequence.blocks = prefix.shared;
  for (const backends::BlockId block : sequence.blocks) pool_.hold(block);
  for (const backends::BlockId block : prefix.state) pool_.hold(block);
  if (prefix.tokens % kBlockTokens != 0) pool_.touch(prefix.partial);
  reserve(sequence);
  // Even if its source has just been given away: copies come before anything is written.
  if (prefix.tokens % kBlockTokens != 0) {
    copies_.push_back({prefix.partial, sequence.blocks[prefix.shared.size()]});
  }
  if (is_recurrent()) start_state(sequence, prefix);
  sequence.computed = prefix.tokens;
  if (!sequence.reused) sequence.reused = prefix.tokens;
  return true;
}

// The prefix's state is held. Without room for a copy of it, the sequence takes it over.
void Scheduler::start_state(Sequence& sequence, const Prefix& prefix) {
  if (pool_.available() < capacity_.state_blocks) {
    sequence.state = prefix.state;
    pool_.forget_state(sequence.state);
  } else {
    sequence.state = allocate_state();
    for (size_t i = 0; i < prefix.state.size(); ++i) {
      copies_.push_back({prefix.state[i], sequence.state[i]});
      pool_.release(prefix.state[i]);
    }
  }
  if (!rules_.reuse_unit) return;
  const size_t size = sequence.tokens.size();
  const size_t unit = *rules_.reuse_unit;
  for (const size_t length :
       {prefix.common, round_down(size - std::min(size, kTemplateTail), unit)}) {
    if (length >= prefix.tokens + unit) sequence.landmarks.insert(length);
  }
}

std::vector<backends::BlockId> Scheduler::allocate_state() {
  std::vector<backends::BlockId> blocks(capacity_.state_blocks);
  std::ranges::generate(blocks, [&] { return pool_.allocate(); });
  return blocks;
}

// Only in blocks that no sequence needs.
void Scheduler::plan_snapshots(const Slice& slice) {
  Sequence& sequence = *slice.sequence;
  std::set<size_t>& landmarks = sequence.landmarks;
  for (; !landmarks.empty() && *landmarks.begin() <= sequence.computed;
       landmarks.erase(landmarks.begin())) {
    if (pool_.available() < capacity_.state_blocks) continue;
    sequence.snapshots.push_back({*landmarks.begin(), allocate_state()});
  }
}

bool Scheduler::reserve(Sequence& sequence, size_t drafts) {
  const size_t needed = ceil_div(sequence.tokens.size() + drafts, kBlockTokens);
  if (needed > sequence.blocks.size() + pool_.available()) return false;
  while (sequence.blocks.size() < needed) sequence.blocks.push_back(pool_.allocate());
  return true;
}

void Scheduler::commit() {
  committed_ = true;
  for (const Slice& slice : plan_) {
    // While it decodes, a sequence's last block is published only when it is full.
    Sequence& sequence = *slice.sequence;
    const size_t end = slice.length - slice.drafts > 1 ? ceil_div(sequence.computed, kBlockTokens)
                                                       : sequence.computed / kBlockTokens;
    for (size_t block = slice.first_position / kBlockTokens; block < end; ++block) {
      publish(sequence, block);
    }
    if (is_recurrent() && slice.drafts > 0) {
      sequence.ahead = std::exchange(sequence.state, std::move(sequence.snapshots.back().blocks));
      sequence.snapshots.pop_back();
    }
    for (auto& [length, blocks] : std::exchange(sequence.snapshots, {})) {
      publish_state(sequence, length, blocks);
      release(blocks);
    }
  }
}

// Drafts take only what the tokens have left, and preempt nobody.
void Scheduler::add_drafts(Slice& slice) {
  Sequence& sequence = *slice.sequence;
  const size_t size = sequence.tokens.size();
  if (sequence.computed < size || pool_.available() < capacity_.state_blocks) return;
  const size_t room =
      (sequence.blocks.size() + pool_.available() - capacity_.state_blocks) * kBlockTokens - size;
  slice.drafts = std::min({sequence.drafts.size(), tokens_left_, outputs_left_, room});
  if (slice.drafts == 0) return;
  reserve(sequence, slice.drafts);
  if (is_recurrent()) sequence.snapshots.push_back({size, allocate_state()});
  slice.length += slice.drafts;
  slice.outputs += slice.drafts;
  tokens_left_ -= slice.drafts;
  outputs_left_ -= slice.drafts;
}

void Scheduler::settle_drafts() {
  for (const Slice& slice : plan_) {
    if (slice.drafts == 0) continue;
    Sequence& sequence = *slice.sequence;
    const size_t first = sequence.computed;
    const size_t taken = std::max(sequence.tokens.size() - 1, first) - first;
    if (taken == slice.drafts) sequence.state.swap(sequence.ahead);
    if (taken == slice.drafts || !is_recurrent()) sequence.computed += taken;
    for (size_t block = first / kBlockTokens; block < sequence.computed / kBlockTokens; ++block) {
      publish(sequence, block);
    }
    release(sequence.ahead);
    sequence.drafts.clear();
  }
}

void Scheduler::publish(Sequence& sequence, size_t block) {
  if (!rules_.reuse_unit) return;
  const size_t end = round_down(sequence.computed, std::min(matching_unit(), kBlockTokens));
  if (end <= block * kBlockTokens) return;
  pool_.publish(sequence.blocks[block], digest_before(sequence, block),
                tokens_of_block(sequence, block, end));
}

void Scheduler::publish_state(Sequence& sequence, size_t length,
                              std::span<const backends::BlockId> blocks) {
  const size_t block = (length - 1) / kBlockTokens;
  publish(sequence, block);
  pool_.publish_state(blocks, digest_before(sequence, block),
                      tokens_of_block(sequence, block, length));
}

// A sequence that stops leaves its own state behind as a snapshot.
void Scheduler::publish_end(Sequence& sequence) {
  publish(sequence, sequence.computed / kBlockTokens);
  if (is_recurrent() && sequence.computed >= rules_.reuse_unit.value_or(SIZE_MAX)) {
    publish_state(sequence, sequence.computed, sequence.state);
  }
}

// From the end, so that the start of a prefix is the last to be evicted.
void Scheduler::release(std::vector<backends::BlockId>& blocks) {
  for (; !blocks.empty(); blocks.pop_back()) pool_.release(blocks.back());
}

void Scheduler::release(Sequence& sequence) {
  for (auto& [length, blocks] : std::exchange(sequence.snapshots, {})) release(blocks);
  release(sequence.ahead);
  release(sequence.state);
  release(sequence.blocks);
  sequence.landmarks.clear();
  sequence.computed = 0;
}

void Scheduler::preempt_last() {
  const auto last = std::prev(running_.end());
  publish_end(**last);
  release(**last);
  waiting_.insert(running_.extract(last));
  ++preemptions_;
}

void Scheduler::schedule(Sequence& sequence) {
  const size_t first = sequence.computed;
  if (first == sequence.tokens.size()) return;
  const size_t first_output = std::max(first, sequence.first_output);
  size_t end =
      std::min({sequence.tokens.size(), first + tokens_left_, first_output + outputs_left_});
  if (!sequence.keys.empty()) {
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

}  // namespace isoline::engine
