#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backends/interface/backend.h"
#include "engine/scheduling/block_pool.h"
#include "engine/scheduling/cache_observer.h"

namespace isoline::engine {

// Gives sequences their blocks and recurrent states, and lets them reuse what others have computed.
//
// A cache group with a window holds blocks only from there to the end of the next step. Those that
// it has passed stay in the prefix cache until their memory is needed, and a prefix can be reused
// if the window before its end is still there.
//
// A recurrent state cannot be rewound, so with one a prefix is reused only as far as a snapshot.
// Snapshots are taken where a sequence stops, near the end of its prompt, and where prompts
// diverge. One more is taken before drafts. If any is wrong, those that were right are computed
// again.
class BlockManager {
 public:
  // Whole blocks are shared. A block that is wanted only in part is copied, as its taker will
  // write to it.
  struct Prefix {
    std::vector<backends::BlockId> shared;   // The start of a block table.
    std::vector<backends::BlockId> partial;  // By cache group, or empty.
    size_t tokens = 0;
    std::vector<backends::BlockId> state;
    size_t common = 0;  // The tokens that are in the cache, with or without a state after them.
  };

  // Prefixes are reused in multiples of `reuse_unit` tokens, or without one not at all.
  BlockManager(const backends::Capacity& capacity, std::optional<size_t> reuse_unit);
  BlockManager(const BlockManager&) = delete;
  BlockManager& operator=(const BlockManager&) = delete;

  void add_observer(CacheObserver& observer) { observers_.push_back(&observer); }
  BlockPool& pool() { return pool_; }

  size_t available() const { return pool_.available(); }
  bool is_recurrent() const { return capacity_.state_blocks > 0; }
  void forget_prefixes() { pool_.forget_contents(); }

  Prefix find_prefix(Sequence& sequence) const;
  // Whether `other` will leave a prefix of at least `least` tokens that `sequence` can reuse. With
  // a recurrent state, this also marks where that prefix ends for a snapshot.
  bool promise_prefix(Sequence& sequence, Sequence& other, size_t least) const;

  // Planning a step. A call that returns false has found no room, and changed nothing.
  void begin_step() { copies_.clear(); }
  void release_passed(Sequence& sequence);
  bool start(Sequence& sequence, const Prefix& prefix);
  bool reserve(Sequence& sequence, size_t drafts = 0);
  void plan_snapshots(Sequence& sequence);
  size_t reserve_drafts(Sequence& sequence, size_t most);  // Returns how many there is room for.
  std::span<const backends::BlockCopy> copies() const { return copies_; }

  // After a step; see Scheduler::commit and Scheduler::settle_drafts.
  void commit(const ScheduledSeq& scheduled);
  void settle_drafts(const ScheduledSeq& scheduled);

  // For a sequence that stops. The first needs all that it counts as computed to have run.
  void publish_end(Sequence& sequence);
  void release(Sequence& sequence);

  // Enter held blocks in the prefix cache, as the keys and values, or the recurrent state, that a
  // sequence has when it is `end` tokens long.
  void publish_block(Sequence& sequence, size_t end, size_t group, backends::BlockId block);
  void publish_state(Sequence& sequence, size_t end, std::span<const backends::BlockId> blocks);

 private:
  // A state may follow any token, and is of no use without the keys and values up to there.
  size_t matching_unit() const { return is_recurrent() ? 1 : *reuse_unit_; }
  size_t groups() const { return capacity_.cache_groups.size(); }
  void shorten_to_blocks(Sequence& sequence, Prefix& prefix) const;
  size_t find_blocks(Sequence& sequence, size_t group, Prefix& prefix) const;
  void shorten_to_state(Sequence& sequence, Prefix& prefix) const;
  void start_state(Sequence& sequence, const Prefix& prefix);
  std::vector<backends::BlockId> allocate_state();
  void publish(Sequence& sequence, size_t block);
  void publish_snapshot(Sequence& sequence, size_t length,
                        std::span<const backends::BlockId> blocks);
  void release(std::vector<backends::BlockId>& blocks);

  backends::Capacity capacity_;
  std::optional<size_t> reuse_unit_;
  std::vector<CacheObserver*> observers_;
  BlockPool pool_;
  std::vector<backends::BlockCopy> copies_;
};

}  // namespace isoline::engine
