#include "engine/scheduling/block_pool.h"

#include <algorithm>
#include <utility>

namespace isoline::engine {

BlockPool::BlockId BlockPool::allocate() {
  auto block = static_cast<BlockId>(blocks_.size());
  if (!blank_.empty()) {
    block = blank_.back();
    blank_.pop_back();
  } else if (blocks_.size() < size_) {
    blocks_.emplace_back();
  } else {
    block = idle_.front();
    hold(block);
    forget(block);
  }
  blocks_[block].holders = 1;
  return block;
}

void BlockPool::hold(BlockId block) {
  if (blocks_[block].holders++ == 0) idle_.erase(blocks_[block].idle);
}

void BlockPool::release(BlockId block) {
  if (--blocks_[block].holders > 0) return;
  if (blocks_[block].contents || blocks_[block].state) {
    blocks_[block].idle = idle_.insert(idle_.end(), block);
  } else {
    blank_.push_back(block);
  }
}

bool BlockPool::is_full(BlockId block) const {
  const auto& contents = blocks_[block].contents;
  return contents && (*contents)->first.second.size() == backends::kBlockTokens;
}

bool BlockPool::publish(BlockId block, const Context& before, std::span<const TokenId> tokens) {
  if (find(before, tokens).tokens == tokens.size()) return false;
  if (const auto& shorter = blocks_[block].contents) contents_.erase(*shorter);
  blocks_[block].contents =
      contents_.emplace(std::pair(before, std::vector(tokens.begin(), tokens.end())), block).first;
  return true;
}

void BlockPool::forget_contents() {
  for (BlockId block = 0; block < blocks_.size(); ++block) forget(block);
  blank_.insert(blank_.end(), idle_.begin(), idle_.end());
  idle_.clear();
}

void BlockPool::forget(BlockId id) {
  Block& block = blocks_[id];
  ++block.version;
  if (block.contents) {
    contents_.erase(*std::exchange(block.contents, std::nullopt));
    on_evicted_(id);
  }
  if (!block.state) return;
  const auto state = states_.extract(*block.state);
  for (const BlockId part : state.mapped()) {
    blocks_[part].state.reset();
    ++blocks_[part].version;
    if (is_held(part)) continue;
    idle_.erase(blocks_[part].idle);
    blank_.push_back(part);
  }
}

bool BlockPool::publish_state(std::span<const BlockId> blocks, const Context& before,
                              std::span<const TokenId> tokens) {
  const auto [state, is_new] = states_.try_emplace(
      {before, std::vector(tokens.begin(), tokens.end())}, blocks.begin(), blocks.end());
  if (!is_new) return false;
  for (const BlockId block : blocks) blocks_[block].state = state;
  return true;
}

BlockPool::StateMatch BlockPool::find_state(const Context& before,
                                            std::span<const TokenId> tokens) const {
  // If the key before this one is no start of it, any that is lies within what the two share.
  for (Key key{before, {tokens.begin(), tokens.end()}}; !key.second.empty();) {
    const auto next = states_.upper_bound(key);
    if (next == states_.begin() || std::prev(next)->first.first != before) break;
    const auto& [found, blocks] = *std::prev(next);
    key.second.erase(std::ranges::mismatch(key.second, found.second).in1, key.second.end());
    if (key == found) return {blocks, key.second.size()};
  }
  return {};
}

BlockPool::Match BlockPool::find(const Context& before, std::span<const TokenId> tokens) const {
  Match best;
  const auto consider = [&](const Contents::value_type& entry) {
    if (entry.first.first != before) return;
    const size_t common = std::ranges::mismatch(tokens, entry.first.second).in1 - tokens.begin();
    if (common > best.tokens) best = {entry.second, common};
  };
  const auto next = contents_.lower_bound({before, std::vector(tokens.begin(), tokens.end())});
  if (next != contents_.end()) consider(*next);
  if (next != contents_.begin()) consider(*std::prev(next));
  return best;
}

}  // namespace isoline::engine
