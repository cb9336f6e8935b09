#include <algorithm>
#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "engine/offload/block_store.h"

namespace isoline::engine {
namespace {

class MemoryStore final : public BlockStore {
 public:
  explicit MemoryStore(size_t most_bytes) : most_bytes_(most_bytes) {}

  bool touch(const Digest& key) override { return find(key) != nullptr; }

  bool read(const Digest& key, std::span<std::byte> out) override {
    const Value value = find(key);
    if (!value || value->size() != out.size()) return false;
    std::ranges::copy(*value, out.begin());
    return true;
  }

  void write(const Digest& key, std::span<const std::byte> value) override {
    auto copy = std::make_shared<const std::vector<std::byte>>(value.begin(), value.end());
    const std::lock_guard lock(mutex_);
    if (places_.contains(key)) return;
    places_[key] = entries_.emplace(entries_.end(), key, std::move(copy));
    for (bytes_ += value.size() + kOverhead; bytes_ > most_bytes_; entries_.pop_front()) {
      bytes_ -= entries_.front().second->size() + kOverhead;
      places_.erase(entries_.front().first);
    }
  }

  void clear() override {
    const std::lock_guard lock(mutex_);
    places_.clear();
    entries_.clear();
    bytes_ = 0;
  }

 private:
  static constexpr size_t kOverhead = 256;                      // Of an entry's nodes.
  using Value = std::shared_ptr<const std::vector<std::byte>>;  // So that no copy holds the lock.
  using Entries = std::list<std::pair<Digest, Value>>;

  Value find(const Digest& key) {
    const std::lock_guard lock(mutex_);
    const auto found = places_.find(key);
    if (found == places_.end()) return nullptr;
    entries_.splice(entries_.end(), entries_, found->second);
    return found->second->second;
  }

  size_t most_bytes_;
  std::mutex mutex_;
  Entries entries_;  // The least recently used first.
  std::map<Digest, Entries::iterator> places_;
  size_t bytes_ = 0;
};

}  // namespace

std::shared_ptr<BlockStore> make_memory_store(size_t most_bytes) {
  return std::make_shared<MemoryStore>(most_bytes);
}

}  // namespace isoline::engine
