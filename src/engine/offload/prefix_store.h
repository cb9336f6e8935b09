#pragma once

#include <functional>

#include "engine/offload/block_store.h"
#include "engine/scheduling/sequence.h"
#include "loading/executor/executor.h"

namespace isoline::engine {

using BlockStores = std::vector<std::shared_ptr<BlockStore>>;  // The fastest first.

// One version of one model's prefixes, in some BlockStores. Any thread may call it.
//
// Each value is one block. A cache group's blocks are kept when they are full. A recurrent state is
// kept as its blocks, with the keys and values of the unfinished block before it.
class PrefixStore {
 public:
  // A block of the prefix with this digest. The parts are the cache groups, and then a state's.
  struct Key {
    Digest prefix;
    size_t part;
  };
  // An empty value, which says that some state ends within the block after the prefix.
  static constexpr size_t kStateMark = SIZE_MAX;

  // Fails if the executor's device cannot move blocks.
  PrefixStore(BlockStores tiers, loading::Executor& executor, const Digest& fingerprint);

  size_t block_bytes() const { return block_bytes_; }

  // The longest start of a sequence that can be loaded. It waits for the disk.
  size_t find(Sequence& sequence) const;
  // Those that are touched last are the last to be dropped.
  void touch(const Key& key) const;
  bool read(const Key& key, std::span<std::byte> out) const;
  // `value` is called only if a tier lacks it.
  void write(const Key& key, const std::function<std::span<const std::byte>()>& value) const;

 private:
  Digest name_of(const Key& key) const;
  bool has(const Key& key) const;
  bool has_windows(Sequence& sequence, size_t length) const;
  bool has_state(Sequence& sequence, size_t length) const;
  size_t find_state(Sequence& sequence, size_t most) const;

  BlockStores tiers_;
  backends::Capacity capacity_;
  size_t unit_;  // Of prefixes without a state.
  size_t block_bytes_;
  Digest identity_;
};

// The backends that keep something under a block's number: the model's, and an MTP head's.
std::vector<backends::Backend*> block_owners(loading::Executor& executor);

}  // namespace isoline::engine
