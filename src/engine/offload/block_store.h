#pragma once

#include <filesystem>
#include <memory>
#include <span>

#include "base/digest.h"

namespace isoline::engine {

// Keeps blocks of the cache outside the device, up to a size, and drops the least recently used.
// Any thread may call it. Nothing throws: whatever goes wrong is a miss.
class BlockStore {
 public:
  BlockStore() = default;
  BlockStore(const BlockStore&) = delete;
  BlockStore& operator=(const BlockStore&) = delete;
  virtual ~BlockStore() = default;

  // Whether it has the key, which then counts as just used.
  virtual bool touch(const Digest& key) = 0;
  // False unless the value is whole, and fills `out` exactly.
  virtual bool read(const Digest& key, std::span<std::byte> out) = 0;
  virtual void write(const Digest& key, std::span<const std::byte> value) = 0;
  virtual void clear() = 0;
};

std::shared_ptr<BlockStore> make_memory_store(size_t most_bytes);
// Any number of the same user's processes may share the folder. Fails if it cannot be used.
std::shared_ptr<BlockStore> open_disk_store(const std::filesystem::path& folder, size_t most_bytes);

}  // namespace isoline::engine
