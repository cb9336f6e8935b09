#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <optional>
#include <span>

#include "base/token.h"

// A draft is worth checking if its chance of being taken exceeds its price, which is the time that
// it adds over the time of a token. Both are learnt as the engine runs.
namespace isoline::engine {

// The price of a draft, for each number of sequences in a step.
class DraftCostModel {
 public:
  // Takes the time of a decoding step, drafting included, which had `extra` rows for drafts.
  void record(size_t sequences, size_t extra, double seconds);
  // None if a step without drafts is due, to set the others against.
  std::optional<double> quote(size_t sequences) const;

 private:
  struct Entry {
    double plain_seconds;
    double price;
    size_t age = 0;  // Steps with drafts, since the last without.
  };

  std::map<size_t, Entry> entries_;
};

// The chances of one sequence's drafts, by the evidence for each. A draft that is right is one more
// piece of evidence for the next.
class AcceptanceEstimator {
 public:
  AcceptanceEstimator();

  // Compares drafts with as many real tokens as have come since.
  void learn(size_t evidence, std::span<const TokenId> drafts, std::span<const TokenId> tokens);
  size_t worthwhile(size_t evidence, double price, size_t most) const;

 private:
  static constexpr size_t kLevels = 9;  // The last is for all the rest.

  std::array<double, kLevels> chances_{};
};

}  // namespace isoline::engine
