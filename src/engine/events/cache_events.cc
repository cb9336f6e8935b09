#include "engine/events/cache_events.h"

#include <algorithm>

#include "engine/adapters/adapter_store.h"
#include "engine/scheduling/prefixes.h"

namespace isoline::engine {
namespace {

constexpr size_t kMaxEventsInBatch = 4096;  // vllm-router takes no more.
constexpr const char* kMedium = "GPU";      // Routers call any device's own memory that.

Json as_binary(const Digest& digest) { return Json::binary({digest.begin(), digest.end()}); }

size_t longest_lived(const std::vector<graph::CacheGroup>& groups) {
  const auto window = [](const graph::CacheGroup& group) {
    return group.window.value_or(SIZE_MAX);
  };
  return std::ranges::max_element(groups, {}, window) - groups.begin();
}

}  // namespace

Json all_blocks_cleared() { return {{"type", "AllBlocksCleared"}}; }

CacheEvents::CacheEvents(EventPublisher& publisher, const loading::ServedModel& model,
                         const Jobs& jobs)
    : publisher_(publisher),
      jobs_(jobs),
      block_size_(event_block_size(model.options())),
      group_(longest_lived(model.plan().capacity.cache_groups)) {}

// A block of the cache is several of --block-size. The last has its digest, as the next one's
// parent.
Json CacheEvents::hashes_of(const Digest& block) const {
  Json hashes = Json::array();
  for (size_t end = block_size_; end < backends::kBlockTokens; end += block_size_) {
    hashes.push_back(as_binary(Hasher().add(block).add(std::to_string(end)).finish()));
  }
  hashes.push_back(as_binary(block));
  return hashes;
}

void CacheEvents::on_block(Sequence& sequence, size_t end, size_t group, backends::BlockId block) {
  const auto found = jobs_.find(&sequence);
  if (group != group_ || found == jobs_.end() || found->second.is_salted) return;
  if (!sequence.encoder_digests.empty() && sequence.encoder_digests[0].first.first < end) return;
  const AdapterPtr& adapter = found->second.adapter;
  const size_t index = last_block(end);
  add({{"type", "BlockStored"},
       {"block_hashes", hashes_of(stored_[block] = prefix_digest(sequence, end))},
       {"parent_block_hash", index > 0 ? as_binary(digest_before(sequence, index)) : Json()},
       {"token_ids", tokens_of_block(sequence, index, end)},
       {"block_size", block_size_},
       {"lora_id", adapter ? Json(adapter->id) : Json()},
       {"medium", kMedium},
       {"lora_name", adapter ? Json(adapter->source.name) : Json()}});
}

void CacheEvents::on_evicted(backends::BlockId block) {
  if (const auto gone = stored_.extract(block))
    add({{"type", "BlockRemoved"},
         {"block_hashes", hashes_of(gone.mapped())},
         {"medium", kMedium}});
}

void CacheEvents::clear() {
  stored_.clear();
  events_ = Json::array({all_blocks_cleared()});
}

void CacheEvents::add(Json event) {
  events_.push_back(std::move(event));
  if (events_.size() == kMaxEventsInBatch) flush();
}

void CacheEvents::flush() {
  if (!events_.empty()) publisher_.publish(std::exchange(events_, Json::array()));
}

}  // namespace isoline::engine
