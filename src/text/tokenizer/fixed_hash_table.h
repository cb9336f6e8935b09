#pragma once

#include <bit>
#include <cstdint>
#include <numeric>
#include <vector>

namespace isoline::text {

// A hash table that is built once. Its buckets lie end to end, with no node or key of their own, so
// it takes a fraction of std::unordered_map's memory.
template <typename T>
class FixedHashTable {
 public:
  FixedHashTable() = default;

  template <typename Hash>
  FixedHashTable(const std::vector<T>& values, Hash hash)
      : values_(values.size()), starts_(std::bit_ceil(values.size()) + 1) {
    for (const T& value : values) ++starts_[bucket_of(hash(value))];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (const T& value : values) values_[--starts_[bucket_of(hash(value))]] = value;
  }

  // The last of the given values that matches, or null.
  template <typename Matches>
  const T* find(uint64_t hash, Matches matches) const {
    const size_t bucket = bucket_of(hash);
    for (size_t i = starts_[bucket]; i < starts_[bucket + 1]; ++i) {
      if (matches(values_[i])) return &values_[i];
    }
    return nullptr;
  }

 private:
  size_t bucket_of(uint64_t hash) const {
    return (hash * 0x9E37'79B9'7F4A'7C15U >> 32U) & (starts_.size() - 2);
  }

  std::vector<T> values_;
  std::vector<uint32_t> starts_{0, 0};
};

}  // namespace isoline::text
