#include "engine/adapters/adapter_feed.h"

namespace isoline::engine {

void AdapterFeed::add(Sequence& sequence, const AdapterPtr& adapter) {
  if (adapter) users_[&sequence] = adapter;
}

void AdapterFeed::keep_ready(std::vector<AdapterId>& adapters) {
  std::map<AdapterId, AdapterPtr> in_use;
  for (const auto& [sequence, adapter] : users_) in_use[adapter->id] = adapter;
  std::vector<AdapterPtr> wanted;
  for (const AdapterId id : adapters) wanted.push_back(in_use[id]);
  states_ = store_.want(wanted);
  std::erase_if(adapters, [&](AdapterId id) { return !states_[id].weights; });
}

void AdapterFeed::release_all() {
  if (!states_.empty()) states_ = store_.want({});
}

const loading::AdapterWeights& AdapterFeed::weights_of(const Sequence& sequence) const {
  static const loading::AdapterWeights kNone;
  return sequence.adapter == kBaseModel ? kNone : *states_.at(sequence.adapter).weights;
}

Failures AdapterFeed::failures() const {
  Failures failed;
  for (const auto& [id, state] : states_) {
    if (!state.failure) continue;
    for (const auto& [sequence, adapter] : users_) {
      if (adapter->id == id) failed.emplace_back(sequence, *state.failure);
    }
  }
  return failed;
}

void AdapterFeed::list_names(std::set<std::string>& running, std::set<std::string>& waiting) const {
  for (const auto& [sequence, adapter] : users_) {
    (sequence->block_table.empty() ? waiting : running).insert(adapter->source.name);
  }
}

}  // namespace isoline::engine
