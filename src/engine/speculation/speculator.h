#pragma once

#include <unordered_map>

#include "engine/speculation/draft_costs.h"
#include "engine/speculation/drafter.h"

namespace isoline::engine {

struct DraftCounts {
  size_t rounds = 0;  // Times that a sequence had drafts checked.
  size_t checked = 0;
  size_t taken = 0;
  std::array<size_t, loading::SpeculationOptions::kMaxDrafts> taken_by_position{};
};

// Decides after each step how many drafts each sequence should have, and has them made.
class Speculator {
 public:
  // Null if the options ask for no speculation.
  static std::unique_ptr<Speculator> make(loading::Executor& executor);
  Speculator(loading::SpeculationOptions options, std::unique_ptr<Drafter> drafter)
      : options_(std::move(options)), drafter_(std::move(drafter)) {}

  // The step took `seconds`. Each request has the most drafts that its sequence has room for.
  void follow(const backends::Step& step, double seconds, std::span<DraftRequest> requests);
  void forget(const Sequence& sequence);
  // Whether it runs a network after each step, which must then be the only one in flight.
  bool runs_a_network() const { return !drafter_->is_free(); }
  const DraftCounts& counts() const { return counts_; }

 private:
  struct Track {
    AcceptanceEstimator acceptance;
    std::vector<TokenId> drafts;  // The latest, checked or not.
    size_t position = 0;          // Of the first draft.
    size_t evidence = 0;
    size_t worthwhile = 0;
  };

  void record_step(double seconds, std::span<const DraftRequest> requests);
  size_t decide(const DraftRequest& request, std::optional<double> price);

  loading::SpeculationOptions options_;
  std::unique_ptr<Drafter> drafter_;
  DraftCostModel costs_;
  AcceptanceEstimator usual_acceptance_;  // Of all sequences. A new one starts from them.
  std::unordered_map<const Sequence*, Track> tracks_;
  double drafting_seconds_ = 0;  // For the step that comes next.
  double savings_ = 0;           // Towards a draft that is made only to learn from.
  DraftCounts counts_;
};

}  // namespace isoline::engine
