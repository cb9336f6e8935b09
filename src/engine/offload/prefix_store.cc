#include "engine/offload/prefix_store.h"

#include <algorithm>

#include "engine/scheduling/prefixes.h"

namespace isoline::engine {

using backends::kBlockTokens;

std::vector<backends::Backend*> block_owners(loading::Executor& executor) {
  if (executor.source().model.mtp_head) return {&executor.backend(), executor.draft()};
  return {&executor.backend()};
}

// The fingerprint says what a block means, and the rest how its bytes are laid out.
PrefixStore::PrefixStore(BlockStores tiers, loading::Executor& executor, const Digest& fingerprint)
    : tiers_(std::move(tiers)),
      capacity_(executor.plan().capacity),
      unit_(std::max(executor.options().block_size, kBlockTokens)),
      block_bytes_(0) {
  const std::string_view device = executor.options().device_traits().name;
  for (const backends::Backend* owner : block_owners(executor))
    block_bytes_ += owner->block_bytes();
  if (block_bytes_ == 0) fail("the KV cache of --device {} cannot be offloaded", device);
  const graph::Layout& layout = executor.placement().layout;
  Hasher hasher;
  hasher.add(fingerprint)
      .add(fmt::format("{} {} {} {} {}", device, layout.tensor, layout.pipeline, block_bytes_,
                       capacity_.state_blocks));
  for (const graph::KvCache& cache : executor.source().model.graph.caches)
    hasher.add(std::to_string(cache.group));
  identity_ = hasher.finish();
}

Digest PrefixStore::name_of(const Key& key) const {
  return Hasher().add(identity_).add(key.prefix).add(std::to_string(key.part)).finish();
}

bool PrefixStore::has(const Key& key) const {
  return std::ranges::any_of(tiers_,
                             [name = name_of(key)](const auto& tier) { return tier->touch(name); });
}

void PrefixStore::touch(const Key& key) const {
  for (const auto& tier : tiers_) tier->touch(name_of(key));
}

bool PrefixStore::read(const Key& key, std::span<std::byte> out) const {
  return std::ranges::any_of(tiers_,
                             [&](const auto& tier) { return tier->read(name_of(key), out); });
}

void PrefixStore::write(const Key& key,
                        const std::function<std::span<const std::byte>()>& value) const {
  const Digest name = name_of(key);
  std::optional<std::span<const std::byte>> bytes;
  for (const auto& tier : tiers_) {
    if (tier->touch(name)) continue;
    if (!bytes) bytes = value();
    tier->write(name, *bytes);
  }
}

size_t PrefixStore::find(Sequence& sequence) const {
  size_t blocks = sequence.first_output / kBlockTokens;
  for (size_t group = 0; group < capacity_.cache_groups.size(); ++group) {
    for (size_t block = 0; block < blocks && !capacity_.cache_groups[group].window; ++block) {
      if (!has({digest_before(sequence, block + 1), group})) blocks = block;
    }
  }
  if (capacity_.state_blocks > 0)
    return find_state(sequence, std::min(sequence.first_output, (blocks + 1) * kBlockTokens - 1));
  size_t length = blocks * kBlockTokens / unit_ * unit_;
  while (length > 0 && !has_windows(sequence, length)) length -= unit_;
  return length;
}

bool PrefixStore::has_windows(Sequence& sequence, size_t length) const {
  for (size_t group = 0; group < capacity_.cache_groups.size(); ++group) {
    if (!capacity_.cache_groups[group].window) continue;
    for (size_t end = length / kBlockTokens; end > capacity_.first_needed(group, length); --end) {
      if (!has({digest_before(sequence, end), group})) return false;
    }
  }
  return true;
}

bool PrefixStore::has_state(Sequence& sequence, size_t length) const {
  const Digest prefix = prefix_digest(sequence, length);
  for (size_t part = capacity_.cache_groups.size() + capacity_.state_blocks; part-- > 0;) {
    if (!has({prefix, part})) return false;
  }
  return has_windows(sequence, length);
}

// A state may follow any token, so only the marked blocks are searched.
size_t PrefixStore::find_state(Sequence& sequence, size_t most) const {
  for (size_t block = ceil_div(most, kBlockTokens); block-- > 0;) {
    if (!has({digest_before(sequence, block), kStateMark})) continue;
    for (size_t length = std::min(most, (block + 1) * kBlockTokens); length > block * kBlockTokens;
         --length) {
      if (has_state(sequence, length)) return length;
    }
  }
  return 0;
}

}  // namespace isoline::engine
