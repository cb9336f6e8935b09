#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace isoline::api {

inline constexpr size_t kMaxStoredBytes = size_t{256} << 20U;

// The responses that /v1/responses keeps, in memory. To make room for a new one, the tenant that
// holds the most loses its oldest, but never the new one itself.
class ResponseStore {
 public:
  using Key = std::pair<size_t, std::string>;  // A tenant, and the response's id.

  struct Entry {
    std::string response;          // Both are JSON.
    std::string items;             // The conversation, up to and with the response's output.
    std::function<void()> cancel;  // While it runs in the background.
  };

  explicit ResponseStore(size_t capacity) : capacity_(capacity) {}
  size_t capacity() const { return capacity_; }

  void put(const Key& id, Entry entry) { store(id, std::move(entry), false); }
  // Replaces a response only if it is still running, and says whether it was.
  bool settle(const Key& id, Entry entry) { return store(id, std::move(entry), true); }

  std::optional<Entry> find(const Key& id) const {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(id);
    return found != entries_.end() ? std::optional(found->second) : std::nullopt;
  }

  void erase(const Key& id) {
    const std::lock_guard lock(mutex_);
    if (drop(id)) std::erase(order_, id);
  }

 private:
  static size_t size_of(const Entry& entry) { return entry.response.size() + entry.items.size(); }

  bool store(const Key& id, Entry entry, bool only_if_running) {
    std::unique_lock lock(mutex_);
    if (only_if_running && (!entries_.contains(id) || !entries_[id].cancel)) return false;
    if (!drop(id)) order_.push_back(id);
    const size_t added = size_of(entry);
    bytes_ += added;
    bytes_by_tenant_[id.first] += added;
    entries_[id] = std::move(entry);
    std::vector<std::function<void()>> cancellations;
    while (bytes_ > capacity_ && order_.size() > 1) {
      const auto largest = std::ranges::max_element(bytes_by_tenant_, {}, [&](const auto& held) {
        const bool has_no_other = held.first == id.first && held.second == added;
        return has_no_other ? 0 : held.second;
      });
      const auto oldest = std::ranges::find_if(
          order_, [&](const Key& each) { return each.first == largest->first && each != id; });
      if (const auto& cancel = entries_[*oldest].cancel) cancellations.push_back(cancel);
      drop(*oldest);
      order_.erase(oldest);
    }
    lock.unlock();
    for (const auto& cancel : cancellations) cancel();
    return true;
  }

  bool drop(const Key& id) {
    const auto node = entries_.extract(id);
    const size_t freed = node ? size_of(node.mapped()) : 0;
    bytes_ -= freed;
    bytes_by_tenant_[id.first] -= freed;
    return !node.empty();
  }

  size_t capacity_;
  mutable std::mutex mutex_;
  std::map<Key, Entry> entries_;
  std::deque<Key> order_;
  size_t bytes_ = 0;
  std::map<size_t, size_t> bytes_by_tenant_;
};

}  // namespace isoline::api
