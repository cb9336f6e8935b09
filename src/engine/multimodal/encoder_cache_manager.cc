#include "engine/multimodal/encoder_cache_manager.h"

#include <algorithm>

namespace isoline::engine {
namespace {

constexpr size_t kMaxStandIns = size_t{1} << 16U;

size_t bytes_per_token(const models::Encoder& encoder) {
  return encoder.graph.values[encoder.graph.logits].width * sizeof(float);
}

}  // namespace

EncoderCacheManager::EncoderCacheManager(loading::EncoderRunner& encoder, size_t bytes,
                                         std::function<void()> on_ready, bool keeps_images_whole)
    : definition_(encoder.definition()),
      keeps_images_whole_(keeps_images_whole),
      worker_(encoder, bytes, std::move(on_ready)),
      budget_(bytes / bytes_per_token(encoder.definition())) {}

// Each encoder input gets a number that no token has, which the prefix cache then compares as it
// does tokens. One that has been forgotten gets a new number, so it can miss but not be mistaken.
TokenId EncoderCacheManager::stand_in_for(const Digest& key) {
  if (stand_ins_.size() == kMaxStandIns) stand_ins_.clear();
  const auto [entry, is_new] = stand_ins_.try_emplace(key);
  if (is_new) entry->second = -1 - static_cast<TokenId>(stand_ins_made_++ % INT32_MAX);
  return entry->second;
}

void EncoderCacheManager::add(Sequence& sequence,
                              const std::vector<loading::PlacedEncoderInput>& encoder_inputs) {
  if (encoder_inputs.empty()) return;
  sequence.cache_tokens = sequence.tokens;
  std::vector<Entry>& entries = entries_[&sequence];
  for (const loading::PlacedEncoderInput& placed : encoder_inputs) {
    const Digest key =
        Hasher().add(sequence.cache_namespace).add(placed.encoder_input->digest).finish();
    const size_t origin =
        entries.empty() ? placed.first : entries.back().position_after(placed.first);
    entries.push_back(
        {placed, key, origin, origin + definition_.positions_taken(placed.encoder_input->grid)});
    std::fill_n(&sequence.cache_tokens[placed.first], placed.encoder_input->tokens(),
                stand_in_for(key));
    if (keeps_images_whole_)
      sequence.whole_images.push_back({placed.first, placed.encoder_input->tokens()});
  }
}

void EncoderCacheManager::remove(const Sequence& sequence) {
  const auto found = entries_.find(&sequence);
  if (found == entries_.end()) return;
  for (Entry& entry : found->second) release(entry);
  entries_.erase(found);
}

void EncoderCacheManager::release(Entry& entry) {
  if (std::exchange(entry.encoding, nullptr)) held_ -= entry.placed.encoder_input->tokens();
}

void EncoderCacheManager::release_unneeded() {
  first_in_line_ = true;
  for (auto& [sequence, entries] : entries_) {
    for (Entry& entry : entries) {
      if (sequence->block_table.empty() || entry.end() <= sequence->computed) release(entry);
    }
  }
}

size_t EncoderCacheManager::ready_until(const Sequence& sequence, size_t end,
                                        const LoadedAdapterPtr& adapter) {
  size_t ready = end;
  for (Entry& entry : entries_.find(&sequence)->second) {
    if (entry.end() <= sequence.computed) continue;
    if (entry.placed.first >= end) break;
    const size_t tokens = entry.placed.encoder_input->tokens();
    // The first in line goes whatever the budget, so that every sequence gets its turn.
    const bool is_first = std::exchange(first_in_line_, false);
    if (!entry.encoding && (is_first || held_ + tokens <= budget_ || worker_.knows(entry.key))) {
      entry.encoding = worker_.request(entry.key, entry.placed.encoder_input, adapter);
      held_ += tokens;
    }
    if (!entry.encoding || !entry.encoding->done || entry.encoding->failure) {
      ready = std::min(ready, std::max(entry.placed.first, sequence.computed));
    }
    if (!entry.encoding) break;
  }
  return ready;
}

Failures EncoderCacheManager::failures() const {
  Failures failed;
  for (const auto& [sequence, entries] : entries_) {
    const auto found = std::ranges::find_if(entries, [](const Entry& entry) {
      return entry.encoding && entry.encoding->done && entry.encoding->failure;
    });
    if (found != entries.end()) failed.emplace_back(sequence, *found->encoding->failure);
  }
  return failed;
}

void EncoderCacheManager::fill(backends::Step& step, std::span<const ScheduledSeq> plan) const {
  if (entries_.empty()) return;
  for (const ScheduledSeq& scheduled : plan) {
    const auto found = entries_.find(scheduled.sequence);
    const auto entries =
        found != entries_.end() ? std::span(found->second) : std::span<const Entry>();
    for (size_t token = scheduled.first_position;
         token < scheduled.first_position + scheduled.length; ++token) {
      const auto next = std::ranges::upper_bound(
          entries, token, {}, [](const Entry& entry) { return entry.placed.first; });
      const Entry* last = next != entries.begin() ? &*std::prev(next) : nullptr;
      if (last == nullptr || token >= last->end()) {
        const size_t position = last != nullptr ? last->position_after(token) : token;
        step.coordinates.push_back({position, position, position});
        step.features.push_back(nullptr);
        continue;
      }
      const size_t index = token - last->placed.first;
      const size_t row = step.features.size();
      if (definition_.filler) step.tokens[row] = *definition_.filler;
      if (keeps_images_whole_) {
        step.image_rests.resize(step.tokens.size());
        step.image_rests[row] = static_cast<uint32_t>(last->end() - token - 1);
      }
      auto& coordinates = step.coordinates.emplace_back(
          definition_.coordinates_of(last->placed.encoder_input->grid, index));
      for (size_t& coordinate : coordinates) coordinate += last->origin;
      step.features.push_back(last->encoding->features.row(index).data());
      if (step.owned.empty() || step.owned.back() != last->encoding) {
        step.owned.push_back(last->encoding);
      }
    }
  }
}

}  // namespace isoline::engine
