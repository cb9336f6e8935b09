#pragma once

#include <map>
#include <set>

#include "engine/adapters/adapter_store.h"

namespace isoline::engine {

// Gives sequences the weights of their adapters, as those have their turns. For the engine's
// thread.
class AdapterFeed {
 public:
  explicit AdapterFeed(AdapterStore& store) : store_(store) {}

  void add(Sequence& sequence, const AdapterPtr& adapter);  // Null for the base model.
  void remove(Sequence& sequence) { users_.erase(&sequence); }

  // Asks for these adapters alone, and leaves in the list those whose weights have come.
  void keep_ready(std::vector<AdapterId>& adapters);
  // For an idle engine. Else an adapter that is unloaded could stay in memory until the next
  // request.
  void release_all();

  // The sequence's adapter must be ready. Both parts are null for the base model.
  const loading::AdapterWeights& weights_of(const Sequence& sequence) const;
  Failures failures() const;
  void list_names(std::set<std::string>& running, std::set<std::string>& waiting) const;

 private:
  AdapterStore& store_;
  std::map<Sequence*, AdapterPtr> users_;
  std::map<AdapterId, AdapterStore::State> states_;  // Of the adapters that have their turn.
};

}  // namespace isoline::engine
