#include "engine/offload/offloader.h"

#include <algorithm>
#include <ranges>

#include "base/log.h"
#include "engine/scheduling/prefixes.h"

namespace isoline::engine {

using backends::kBlockTokens;

Offloader::Offloader(std::shared_ptr<const PrefixStore> store, loading::Executor& executor,
                     BlockManager& blocks, std::function<void()> on_done)
    : store_(std::move(store)),
      capacity_(executor.plan().capacity),
      blocks_(blocks),
      pool_(blocks.pool()),
      on_done_(std::move(on_done)),
      save_buffer_(store_->block_bytes()) {
  for (backends::Backend* owner : block_owners(executor))
    owners_.emplace_back(owner, owner->block_bytes());
  blocks.add_observer(*this);
}

void Offloader::advance(uint64_t submitted, uint64_t completed) {
  for (; !saves_.empty() && saves_.front().tasks == 0; saves_.pop_front()) {
    for (const Part& part : saves_.front().parts) pool_.release(part.block);
    saving_blocks_ -= saves_.front().parts.size();
  }
  if (load_ && load_->has_started && load_->tasks == 0) end_load();
  if (load_ && !load_->after_step) load_->after_step = submitted;
  if (load_ && !load_->has_started && *load_->after_step <= completed) start_load();
  start_saves(submitted, completed);
}

// A prefix is of no use without its start, so that is touched last.
void Offloader::remove(Sequence& sequence) {
  if (load_ && load_->sequence == &sequence) load_->sequence = nullptr;
  toucher_.try_post([this, prefixes = sequence.prefixes] {
    for (const Digest& prefix : prefixes | std::views::drop(1) | std::views::reverse) {
      for (size_t group = 0; group < capacity_.cache_groups.size(); ++group)
        store_->touch({prefix, group});
    }
  });
}

std::optional<backends::BlockId> Offloader::find_cached(Sequence& sequence, size_t end,
                                                        size_t group) const {
  const std::span<const TokenId> tokens = tokens_of_block(sequence, last_block(end), end);
  const BlockPool::Match match =
      pool_.find({digest_before(sequence, last_block(end)), group}, tokens);
  return match.tokens == tokens.size() ? std::optional(match.block) : std::nullopt;
}

void Offloader::on_block(Sequence& sequence, size_t end, size_t group, BlockId block) {
  Save& save = waiting_saves_.emplace_back();
  save.parts = {{{prefix_digest(sequence, end), group}, block, pool_.version(block)}};
  save.hand_over = sequence.hand_over;
}

void Offloader::on_state(Sequence& sequence, size_t end, std::span<const BlockId> blocks) {
  if (end < kBlockTokens) return;  // Computing it is quicker than loading it.
  std::vector<BlockId> all;
  for (size_t group = 0; group < capacity_.cache_groups.size(); ++group) {
    const std::optional<BlockId> block = find_cached(sequence, end, group);
    if (!block) return;
    all.push_back(*block);
  }
  all.insert(all.end(), blocks.begin(), blocks.end());
  Save& save = waiting_saves_.emplace_back();
  const Digest prefix = prefix_digest(sequence, end);
  for (const BlockId block : all)
    save.parts.push_back({{prefix, save.parts.size()}, block, pool_.version(block)});
  save.state_mark = digest_before(sequence, last_block(end));
  save.hand_over = sequence.hand_over;
}

bool Offloader::is_growing(const Part& part) const {
  return part.key.part < capacity_.cache_groups.size() && pool_.is_held(part.block) &&
         !pool_.is_full(part.block);
}

// Saves hold few blocks at a time. One that is evicted before its turn is not saved.
void Offloader::start_saves(uint64_t submitted, uint64_t completed) {
  for (Save& save : waiting_saves_ | std::views::reverse) {
    if (save.after_step) break;
    save.after_step = submitted;
  }
  const size_t most = std::min(capacity_.blocks / 8, pool_.available() / 2);
  const auto is_evicted = [&](const Part& part) {
    return pool_.version(part.block) != part.version;
  };
  for (auto next = waiting_saves_.begin(); next != waiting_saves_.end();) {
    const auto save = next++;
    if (std::ranges::any_of(save->parts, is_evicted)) {
      waiting_saves_.erase(save);
      continue;
    }
    if (*save->after_step > completed ||
        (!saves_.empty() && saving_blocks_ + save->parts.size() > most))
      break;
    if (std::ranges::any_of(save->parts, std::bind_front(&Offloader::is_growing, this))) continue;
    for (const Part& part : save->parts) pool_.hold(part.block);
    saving_blocks_ += save->parts.size();
    save->tasks = 1;
    // A state can end within a block, which the step in flight may be filling.
    if (save->state_mark) save->after_step = submitted;
    saves_.splice(saves_.end(), waiting_saves_, save);
  }
  for (Save& save : saves_) {
    if (*save.after_step > completed) break;
    if (!std::exchange(save.has_started, true)) saver_.try_post([this, &save] { run_save(save); });
  }
}

void Offloader::run_save(Save& save) {
  try {
    for (const Part& part : save.parts) {
      store_->write(part.key, [&] {
        std::span<std::byte> rest = save_buffer_;
        for (const auto& [owner, bytes] : owners_)
          owner->export_block(part.block, std::exchange(rest, rest.subspan(bytes)).first(bytes));
        return std::span<const std::byte>(save_buffer_);
      });
    }
    if (save.state_mark)
      store_->write({*save.state_mark, PrefixStore::kStateMark},
                    [] { return std::span<const std::byte>(); });
  } catch (const std::exception& error) {
    log::warning("a block of the cache was not saved: {}", error.what());
  }
  --save.tasks;
  on_done_();
}

// One prefix is loaded at a time, since the next may well share it.
bool Offloader::awaits_load(Sequence& sequence, size_t cached) {
  if (sequence.offloaded <= cached) return false;
  if (!load_) plan_load(sequence);
  if (load_ && load_->sequence == &sequence)
    sequence.before_load = sequence.before_load.value_or(cached);
  return load_ != nullptr;
}

// Without room for it there is no load, and no room for the sequence either.
void Offloader::plan_load(Sequence& sequence) {
  load_ = std::make_unique<Load>();
  Load& load = *load_;
  const size_t length = sequence.offloaded;
  const size_t groups = capacity_.cache_groups.size();
  for (size_t block = 0; block * kBlockTokens < length; ++block) {
    const size_t end = std::min(length, (block + 1) * kBlockTokens);
    for (size_t group = 0; group < groups; ++group) {
      if (block < capacity_.first_needed(group, length)) continue;
      if (const std::optional<BlockId> cached = find_cached(sequence, end, group)) {
        pool_.hold(load.present.emplace_back(*cached));
      } else {
        load.parts.push_back({.key{prefix_digest(sequence, end), group}, .end = end});
      }
    }
  }
  for (size_t part = groups; part < groups + capacity_.state_blocks; ++part) {
    load.parts.push_back({.key{prefix_digest(sequence, length), part}, .end = length});
  }
  if (load.parts.empty() || load.parts.size() > pool_.available()) {
    load.parts.clear();
    return end_load();
  }
  for (Part& part : load.parts) part.block = pool_.allocate();
  load.sequence = &sequence;
}

void Offloader::start_load() {
  load_->has_started = true;
  load_->tasks = kLoadThreads;
  for (size_t task = 0; task < kLoadThreads; ++task) {
    const Range share = Range{0, load_->parts.size()}.part(task, kLoadThreads);
    loaders_.try_post([this, parts = std::span(load_->parts).subspan(share.first, share.count)] {
      run_load(parts);
      if (--load_->tasks == 0) on_done_();
    });
  }
}

void Offloader::run_load(std::span<Part> parts) {
  try {
    std::vector<std::byte> buffer(parts.empty() ? 0 : store_->block_bytes());
    for (Part& part : parts) {
      if (!store_->read(part.key, buffer)) continue;
      std::span<const std::byte> rest = buffer;
      for (const auto& [owner, bytes] : owners_)
        owner->import_block(part.block, std::exchange(rest, rest.subspan(bytes)).first(bytes));
      part.is_loaded = true;
    }
  } catch (const std::exception& error) {
    log::warning("a prefix was not loaded: {}", error.what());
  }
}

void Offloader::end_load() {
  if (Sequence* sequence = load_->sequence) {
    std::vector<BlockId> state;
    for (const Part& part : load_->parts) {
      if (!part.is_loaded) continue;
      part.key.part < capacity_.cache_groups.size()
          ? blocks_.publish_block(*sequence, part.end, part.key.part, part.block)
          : state.push_back(part.block);
    }
    const size_t length = std::exchange(sequence->offloaded, 0);
    if (!state.empty() && state.size() == capacity_.state_blocks)
      blocks_.publish_state(*sequence, length, state);
    on_done_();  // The sequence can start.
  }
  for (const Part& part : load_->parts | std::views::reverse) pool_.release(part.block);
  for (const BlockId block : load_->present | std::views::reverse) pool_.release(block);
  load_.reset();
}

}  // namespace isoline::engine
