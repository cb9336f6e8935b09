#include "engine/scheduling/block_manager.h"

#include <algorithm>
#include <utility>

#include <ranges>

#include "base/arithmetic.h"
#include "engine/scheduling/prefixes.h"

namespace isoline::engine {
namespace {

using backends::kBlockTokens;
using backends::kNoBlock;

// A chat template ends a prompt with a few tokens, such as <think>, that it leaves out when the
// turn becomes history.
constexpr size_t kTemplateTail = 8;

size_t round_down(size_t count, size_t unit) { return count / unit * unit; }

}  // namespace

BlockManager::BlockManager(const backends::Capacity& capacity, std::optional<size_t> reuse_unit)
    : capacity_(capacity),
      reuse_unit_(reuse_unit),
      pool_(capacity.blocks, [this](backends::BlockId block) {
        for (CacheObserver* observer : observers_) observer->on_evicted(block);
      }) {}

// A position whose logits are wanted must be computed, so the prefix ends before it.
BlockManager::Prefix BlockManager::find_prefix(Sequence& sequence) const {
  Prefix prefix;
  if (!reuse_unit_) return prefix;
  prefix.tokens = round_down(sequence.first_output, matching_unit());
  prefix.shared.assign(capacity_.table_size(prefix.tokens), kNoBlock);
  shorten_to_blocks(sequence, prefix);
  prefix.common = round_down(prefix.tokens, *reuse_unit_);
  for (size_t with_state = SIZE_MAX; is_recurrent() && prefix.tokens < with_state;) {
    shorten_to_state(sequence, prefix);
    with_state = prefix.tokens;
    shorten_to_blocks(sequence, prefix);
  }
  const size_t whole = prefix.tokens / kBlockTokens * groups();
  prefix.partial.assign(prefix.shared.data() + whole,
                        prefix.shared.data() + capacity_.table_size(prefix.tokens));
  prefix.shared.resize(whole);
  return prefix;
}

// A shorter prefix moves the windows back, so this goes on until no group lacks anything.
void BlockManager::shorten_to_blocks(Sequence& sequence, Prefix& prefix) const {
  for (size_t before = SIZE_MAX; prefix.tokens < before;) {
    before = prefix.tokens;
    for (size_t group = 0; group < groups(); ++group) {
      prefix.tokens = round_down(find_blocks(sequence, group, prefix), matching_unit());
    }
  }
}

// Enters the blocks that the group needs for the prefix. Returns where the first gap is.
size_t BlockManager::find_blocks(Sequence& sequence, size_t group, Prefix& prefix) const {
  const size_t end = prefix.tokens;
  for (size_t block = capacity_.first_needed(group, end); block * kBlockTokens < end; ++block) {
    backends::BlockId& entry = prefix.shared[block * groups() + group];
    if (entry != kNoBlock) continue;  // It was found for a longer prefix.
    const std::span<const TokenId> tokens = tokens_of_block(sequence, block, end);
    const BlockPool::Match match = pool_.find({digest_before(sequence, block), group}, tokens);
    if (match.tokens > 0) entry = match.block;
    if (match.tokens < tokens.size()) return block * kBlockTokens + match.tokens;
  }
  return end;
}

void BlockManager::shorten_to_state(Sequence& sequence, Prefix& prefix) const {
  const size_t end = std::exchange(prefix.tokens, 0);
  prefix.state.clear();
  for (size_t block = ceil_div(end, kBlockTokens); block-- > 0 && prefix.state.empty();) {
    auto [blocks, tokens] =
        pool_.find_state({digest_before(sequence, block)}, tokens_of_block(sequence, block, end));
    if (tokens > 0) prefix.tokens = block * kBlockTokens + tokens;
    prefix.state = std::move(blocks);
  }
}

bool BlockManager::promise_prefix(Sequence& sequence, Sequence& other, size_t least) const {
  if (other.cache_namespace != sequence.cache_namespace) return false;
  const std::span<const TokenId> wanted = cache_tokens_of(sequence).first(sequence.first_output);
  const size_t common = std::ranges::mismatch(wanted, cache_tokens_of(other)).in1 - wanted.begin();
  const size_t branch = is_recurrent() ? round_down(common, *reuse_unit_) : common;
  if (branch < least) return false;
  if (is_recurrent()) other.checkpoint_positions.insert(branch);
  return true;
}

// All or nothing, and for the whole prompt: one that could not finish would only be preempted.
bool BlockManager::start(Sequence& sequence, const Prefix& prefix) {
  const size_t held = std::ranges::count_if(prefix.shared, [&](backends::BlockId block) {
    return block != kNoBlock && pool_.is_held(block);
  });
  if (capacity_.blocks_for(sequence.tokens.size()) > held + pool_.available()) return false;
  sequence.block_table = prefix.shared;
  sequence.computed = prefix.tokens;
  for (const auto* blocks : {&prefix.shared, &prefix.state, &prefix.partial}) {
    for (const backends::BlockId block : *blocks) {
      if (block != kNoBlock) pool_.hold(block);
    }
  }
  // A source may be given away once its copy is listed: copies are made in order, before any write.
  for (const backends::BlockId source : prefix.partial) {
    pool_.release(source);
    copies_.push_back({source, sequence.block_table.emplace_back(pool_.allocate())});
  }
  reserve(sequence);
  if (is_recurrent()) start_state(sequence, prefix);
  if (!sequence.reused) sequence.reused = prefix.tokens;
  return true;
}

// The prefix's state is held. Without room for a copy of it, the sequence takes it over.
void BlockManager::start_state(Sequence& sequence, const Prefix& prefix) {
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
  if (!reuse_unit_) return;
  const size_t size = sequence.tokens.size();
  const size_t unit = *reuse_unit_;
  for (const size_t length :
       {prefix.common, round_down(size - std::min(size, kTemplateTail), unit)}) {
    if (length >= prefix.tokens + unit) sequence.checkpoint_positions.insert(length);
  }
}

std::vector<backends::BlockId> BlockManager::allocate_state() {
  std::vector<backends::BlockId> blocks(capacity_.state_blocks);
  std::ranges::generate(blocks, [&] { return pool_.allocate(); });
  return blocks;
}

// A step in flight may still read these, but whoever gets them next writes in a later one.
void BlockManager::release_passed(Sequence& sequence) {
  for (size_t group = 0; group < groups(); ++group) {
    for (size_t block = capacity_.first_needed(group, sequence.computed); block-- > 0;) {
      backends::BlockId& entry = sequence.block_table[block * groups() + group];
      if (entry == kNoBlock) break;
      pool_.release(std::exchange(entry, kNoBlock));
    }
  }
}

bool BlockManager::reserve(Sequence& sequence, size_t drafts) {
  std::vector<backends::BlockId>& table = sequence.block_table;
  const size_t length = sequence.length() + drafts;
  table.resize(std::max(table.size(), capacity_.table_size(length)), kNoBlock);
  std::vector<size_t> missing;
  for (size_t group = 0; group < groups(); ++group) {
    const size_t end = capacity_.cache_groups[group].window
                           ? std::min(length, sequence.computed + capacity_.tokens)
                           : length;
    for (size_t block = ceil_div(end, kBlockTokens); block > sequence.computed / kBlockTokens;
         --block) {
      const size_t entry = (block - 1) * groups() + group;
      if (table[entry] != kNoBlock) break;
      missing.push_back(entry);
    }
  }
  if (missing.size() > pool_.available()) return false;
  for (const size_t entry : missing | std::views::reverse) table[entry] = pool_.allocate();
  return true;
}

// Only in blocks that no sequence needs.
void BlockManager::plan_snapshots(Sequence& sequence) {
  std::set<size_t>& checkpoint_positions = sequence.checkpoint_positions;
  for (; !checkpoint_positions.empty() && *checkpoint_positions.begin() <= sequence.computed;
       checkpoint_positions.erase(checkpoint_positions.begin())) {
    if (pool_.available() < capacity_.state_blocks) continue;
    sequence.snapshots.push_back({*checkpoint_positions.begin(), allocate_state()});
  }
}

size_t BlockManager::reserve_drafts(Sequence& sequence, size_t most) {
  if (pool_.available() < capacity_.state_blocks) return 0;
  const size_t size = sequence.tokens.size();
  const size_t entries = sequence.block_table.size() + pool_.available() - capacity_.state_blocks;
  const size_t room = entries / groups() * kBlockTokens - size;
  const size_t drafts = std::min(most, room);
  if (drafts == 0) return 0;
  reserve(sequence, drafts);
  if (is_recurrent()) sequence.snapshots.push_back({size, allocate_state()});
  return drafts;
}

void BlockManager::commit(const ScheduledSeq& scheduled) {
  // While it decodes, a sequence's last block is published only when it is full.
  Sequence& sequence = *scheduled.sequence;
  const size_t end = scheduled.length - scheduled.drafts > 1
                         ? ceil_div(sequence.computed, kBlockTokens)
                         : sequence.computed / kBlockTokens;
  for (size_t block = scheduled.first_position / kBlockTokens; block < end; ++block) {
    publish(sequence, block);
  }
  if (is_recurrent() && scheduled.drafts > 0) {
    sequence.draft_state =
        std::exchange(sequence.state, std::move(sequence.snapshots.back().blocks));
    sequence.snapshots.pop_back();
  }
  for (auto& [length, blocks] : std::exchange(sequence.snapshots, {})) {
    publish_snapshot(sequence, length, blocks);
    release(blocks);
  }
}

void BlockManager::settle_drafts(const ScheduledSeq& scheduled) {
  if (scheduled.drafts == 0) return;
  Sequence& sequence = *scheduled.sequence;
  const size_t first = sequence.computed;
  const size_t taken = std::max(sequence.tokens.size() - 1, first) - first;
  if (taken == scheduled.drafts) sequence.state.swap(sequence.draft_state);
  if (taken == scheduled.drafts || !is_recurrent()) sequence.computed += taken;
  for (size_t block = first / kBlockTokens; block < sequence.computed / kBlockTokens; ++block) {
    publish(sequence, block);
  }
  release(sequence.draft_state);
  sequence.drafts.clear();
}

void BlockManager::publish(Sequence& sequence, size_t block) {
  if (!reuse_unit_) return;
  const size_t end = round_down(sequence.computed, std::min(matching_unit(), kBlockTokens));
  if (end <= block * kBlockTokens) return;
  for (size_t group = 0; group < groups(); ++group) {
    const backends::BlockId id = sequence.block_table[block * groups() + group];
    if (id != kNoBlock)
      publish_block(sequence, std::min(end, (block + 1) * kBlockTokens), group, id);
  }
}

void BlockManager::publish_block(Sequence& sequence, size_t end, size_t group,
                                 backends::BlockId block) {
  const size_t index = last_block(end);
  const bool is_new = pool_.publish(block, {digest_before(sequence, index), group},
                                    tokens_of_block(sequence, index, end));
  if (!is_new || end % kBlockTokens != 0) return;
  for (CacheObserver* observer : observers_) observer->on_block(sequence, end, group, block);
}

void BlockManager::publish_state(Sequence& sequence, size_t end,
                                 std::span<const backends::BlockId> blocks) {
  const size_t index = last_block(end);
  if (!pool_.publish_state(blocks, {digest_before(sequence, index)},
                           tokens_of_block(sequence, index, end)))
    return;
  for (CacheObserver* observer : observers_) observer->on_state(sequence, end, blocks);
}

void BlockManager::publish_snapshot(Sequence& sequence, size_t length,
                                    std::span<const backends::BlockId> blocks) {
  publish(sequence, last_block(length));
  publish_state(sequence, length, blocks);
}

// A sequence that stops leaves its own state behind as a snapshot.
void BlockManager::publish_end(Sequence& sequence) {
  publish(sequence, sequence.computed / kBlockTokens);
  if (is_recurrent() && sequence.computed >= reuse_unit_.value_or(SIZE_MAX)) {
    publish_snapshot(sequence, sequence.computed, sequence.state);
  }
}

// From the end, so that the start of a prefix is the last to be evicted.
void BlockManager::release(std::vector<backends::BlockId>& blocks) {
  for (; !blocks.empty(); blocks.pop_back()) {
    if (blocks.back() != kNoBlock) pool_.release(blocks.back());
  }
}

void BlockManager::release(Sequence& sequence) {
  for (auto& [length, blocks] : std::exchange(sequence.snapshots, {})) release(blocks);
  release(sequence.draft_state);
  release(sequence.state);
  release(sequence.block_table);
  sequence.checkpoint_positions.clear();
  sequence.computed = 0;
}

}  // namespace isoline::engine
