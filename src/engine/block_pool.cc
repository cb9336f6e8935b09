#include "engine/block_pool.h"

#include <algorithm>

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
    idle_.pop_front();
    forget(blocks_[block]);
  }
  blocks_[block].holders = 1;
  return block;
}

void BlockPool::hold(BlockId block) {
  if (blocks_[block].holders++ == 0) idle_.erase(blocks_[block].idle);
}

void BlockPool::release(BlockId block) {
  if (--blocks_[block].holders > 0) return;
  if (blocks_[block].contents) {
    blocks_[block].idle = idle_.insert(idle_.end(), block);
  } else {
    blank_.push_back(block);
  }
}

void BlockPool::publish(BlockId block, const Digest& before, std::span<const TokenId> tokens) {
  if (find(before, tokens).tokens == tokens.size()) return;
  forget(blocks_[block]);
  blocks_[block].contents =
      contents_.emplace(std::pair(before, std::vector(tokens.begin(), tokens.end())), block).first;
}

void BlockPool::forget_contents() {
  for (Block& block : blocks_) forget(block);
  blank_.insert(blank_.end(), idle_.begin(), idle_.end());
  idle_.clear();
}

void BlockPool::forget(Block& block) {
  if (block.contents) contents_.erase(*block.contents);
  block.contents.reset();
}

BlockPool::Match BlockPool::find(const Digest& before, std::span<const TokenId> tokens) const {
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
