#pragma once

#include "engine/scheduling/sequence.h"

namespace isoline::engine {

// Hears what enters and leaves the prefix cache. The step that computes it may still be in flight.
class CacheObserver {
 public:
  CacheObserver() = default;
  CacheObserver(const CacheObserver&) = delete;
  CacheObserver& operator=(const CacheObserver&) = delete;
  virtual ~CacheObserver() = default;

  // A full block, which ends at `end`.
  virtual void on_block(Sequence& sequence, size_t end, size_t group, backends::BlockId block) = 0;
  // The recurrent state after `end` tokens.
  virtual void on_state(Sequence& /*sequence*/, size_t /*end*/,
                        std::span<const backends::BlockId> /*blocks*/) {}
  virtual void on_evicted(backends::BlockId /*block*/) {}
};

}  // namespace isoline::engine
