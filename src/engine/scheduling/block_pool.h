#pragma once

#include <algorithm>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "backends/interface/step.h"
#include "base/digest.h"
#include "base/range.h"

namespace isoline::engine {

// The cache's blocks: who holds them, and what they are known to contain. A block that nobody holds
// keeps its contents until it is needed for something else, the least recently used first.
class BlockPool {
 public:
  using BlockId = backends::BlockId;

  // Identifies everything that came before some tokens and shaped their keys and values, and the
  // cache group that those are for.
  struct Context {
    Digest before;
    size_t group = 0;

    auto operator<=>(const Context&) const = default;
  };

  explicit BlockPool(
      size_t size, std::function<void(BlockId)> on_evicted = [](BlockId) {})
      : size_(size), on_evicted_(std::move(on_evicted)) {}

  size_t available() const { return size_ - blocks_.size() + blank_.size() + idle_.size(); }
  bool is_held(BlockId block) const { return blocks_[block].holders > 0; }
  bool is_full(BlockId block) const;
  // Changes when what the block was published with is no longer to be had from it.
  uint64_t version(BlockId block) const { return blocks_[block].version; }

  size_t ever_used() const { return blocks_.size(); }
  // The blocks never used before that so many allocations would take.
  Range unused_among_next(size_t count) const {
    return {blocks_.size(),
            std::min(count - std::min(count, blank_.size()), size_ - blocks_.size())};
  }

  BlockId allocate();  // One must be available.
  void hold(BlockId block);
  void release(BlockId block);

  // The block must be held. It may go on to take more tokens, and be published again. False if
  // another block has these tokens.
  bool publish(BlockId block, const Context& before, std::span<const TokenId> tokens);
  void forget_contents();

  struct Match {
    BlockId block = 0;
    size_t tokens = 0;
  };
  // The block that starts with the most of these tokens.
  Match find(const Context& before, std::span<const TokenId> tokens) const;

  // The blocks, which must be held, contain the recurrent state after these tokens. When one of
  // them is needed for something else, all are forgotten.
  bool publish_state(std::span<const BlockId> blocks, const Context& before,
                     std::span<const TokenId> tokens);
  // So that whoever holds its blocks may change them.
  void forget_state(std::span<const BlockId> blocks) { forget(blocks.front()); }

  struct StateMatch {
    std::vector<BlockId> blocks;
    size_t tokens = 0;
  };
  // The state after the longest start of these tokens.
  StateMatch find_state(const Context& before, std::span<const TokenId> tokens) const;

 private:
  // In this order, the longest match with a key is one of its two neighbours.
  using Key = std::pair<Context, std::vector<TokenId>>;
  using Contents = std::map<Key, BlockId>;
  using States = std::map<Key, std::vector<BlockId>>;

  struct Block {
    size_t holders = 0;
    uint64_t version = 0;
    std::optional<Contents::iterator> contents;
    std::optional<States::iterator> state;
    std::list<BlockId>::iterator idle;
  };

  void forget(BlockId id);

  size_t size_;
  std::function<void(BlockId)> on_evicted_;
  std::vector<Block> blocks_;   // Only the blocks that have ever been used.
  std::vector<BlockId> blank_;  // A stack, so that memory already resident is used again first.
  std::list<BlockId> idle_;
  Contents contents_;
  States states_;
};

}  // namespace isoline::engine
