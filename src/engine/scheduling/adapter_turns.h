#pragma once

#include <map>
#include <vector>

#include "engine/scheduling/sequence.h"

namespace isoline::engine {

// Shares a step's few places for adapters. They go to the sequences first in line. While one waits
// for a place, an adapter that has one admits only the sequences that had arrived when it got it,
// so batches form and nobody starves. The base model needs no place.
class AdapterTurns {
 public:
  explicit AdapterTurns(size_t places) : places_(places) {}

  // Returns the adapters that now have a place. `next_ticket` is that of the next to arrive.
  std::vector<AdapterId> assign(const Queue& running, const Queue& waiting, uint64_t next_ticket) {
    std::map<AdapterId, uint64_t> before = std::exchange(horizons_, {});
    first_left_out_.reset();
    for (const Queue* queue : {&running, &waiting}) {
      for (const Sequence* sequence : *queue) {
        const AdapterId adapter = sequence->adapter;
        if (adapter == kBaseModel || horizons_.contains(adapter)) continue;
        if (horizons_.size() == places_) {
          first_left_out_ = sequence->turn();
          break;
        }
        horizons_[adapter] = before.try_emplace(adapter, next_ticket).first->second;
      }
    }
    std::vector<AdapterId> placed;
    for (const auto& [adapter, horizon] : horizons_) placed.push_back(adapter);
    return placed;
  }

  bool admits(const Sequence& sequence) const {
    if (sequence.adapter == kBaseModel) return true;
    const auto place = horizons_.find(sequence.adapter);
    return place != horizons_.end() && (!first_left_out_ || sequence.turn() < *first_left_out_ ||
                                        sequence.ticket < place->second);
  }

 private:
  size_t places_;
  std::map<AdapterId, uint64_t> horizons_;
  std::optional<std::pair<int64_t, uint64_t>> first_left_out_;
};

}  // namespace isoline::engine
