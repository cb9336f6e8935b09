#pragma once

#include "base/json.h"
#include "engine/events/event_publisher.h"
#include "engine/job.h"
#include "engine/scheduling/cache_observer.h"
#include "loading/executor/served_model.h"

namespace isoline::engine {

// The tokens in a block, as events have it.
inline size_t event_block_size(const loading::Options& options) {
  return std::min(options.block_size, backends::kBlockTokens);
}

Json all_blocks_cleared();

// Turns the changes of one engine's prefix cache into vLLM's KV events. It tells only of what a
// router could find by tokens alone, and so of nothing with a salt or after an image.
class CacheEvents final : public CacheObserver {
 public:
  CacheEvents(EventPublisher& publisher, const loading::ServedModel& model, const Jobs& jobs);

  // Before the cache forgets everything.
  void clear();
  void flush();

 private:
  void on_block(Sequence& sequence, size_t end, size_t group, backends::BlockId block) override;
  void on_evicted(backends::BlockId block) override;
  Json hashes_of(const Digest& block) const;
  void add(Json event);

  EventPublisher& publisher_;
  const Jobs& jobs_;
  size_t block_size_;
  size_t group_;  // The one that stands for all.
  std::unordered_map<backends::BlockId, Digest> stored_;
  Json events_ = Json::array();
};

}  // namespace isoline::engine
