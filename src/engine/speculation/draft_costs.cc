#include "engine/speculation/draft_costs.h"

#include <algorithm>

namespace isoline::engine {
namespace {

// A step is bound by memory up to about ten rows, and by arithmetic from there on.
double usual_price(size_t sequences) { return std::min(0.1 * static_cast<double>(sequences), 0.9); }

constexpr double kLeastPrice = 0.05;
constexpr size_t kMaxAge = 64;

void move_towards(double& estimate, double sample, double rate) {
  estimate += rate * (sample - estimate);
}

}  // namespace

void DraftCostModel::record(size_t sequences, size_t extra, double seconds) {
  if (extra == 0) {
    Entry& entry =
        entries_.try_emplace(sequences, Entry{seconds, usual_price(sequences)}).first->second;
    move_towards(entry.plain_seconds, seconds, entry.age < kMaxAge ? 0.25 : 0.75);
    // Else a price that came out too high by chance would never be tested again.
    move_towards(entry.price, usual_price(sequences), 1.0 / 512);
    entry.age = 0;
  } else if (const auto found = entries_.find(sequences); found != entries_.end()) {
    Entry& entry = found->second;
    const double share = static_cast<double>(extra) / static_cast<double>(sequences);
    const double sample = (seconds / entry.plain_seconds - 1) / share;
    // A few drafts among many sequences say little.
    move_towards(entry.price, std::clamp(sample, -1.0, 2.0), std::min(share, 2.0) / 8);
    ++entry.age;
  }
}

std::optional<double> DraftCostModel::quote(size_t sequences) const {
  const auto found = entries_.find(sequences);
  if (found == entries_.end() || found->second.age >= kMaxAge) return std::nullopt;
  return std::max(found->second.price, kLeastPrice);
}

AcceptanceEstimator::AcceptanceEstimator()
    : chances_{0, 0.2, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85} {}

void AcceptanceEstimator::learn(size_t evidence, std::span<const TokenId> drafts,
                                std::span<const TokenId> tokens) {
  for (size_t i = 0; i < std::min(drafts.size(), tokens.size()); ++i) {
    const size_t level = std::min(evidence + i, kLevels - 1);
    const bool is_right = drafts[i] == tokens[i];
    move_towards(chances_[level], is_right ? 1 : 0, level + 1 < kLevels ? 1.0 / 6 : 1.0 / 16);
    if (!is_right) return;
  }
}

size_t AcceptanceEstimator::worthwhile(size_t evidence, double price, size_t most) const {
  double chance = 1;
  double tokens = 1;  // That the step is expected to give.
  size_t count = 0;
  for (; evidence > 0 && count < most; ++count) {
    chance *= chances_[std::min(evidence + count, kLevels - 1)];
    // The more that a step gives already, the dearer is its time.
    if (chance * (1 + price * static_cast<double>(count)) <= price * tokens) break;
    tokens += chance;
  }
  return count;
}

}  // namespace isoline::engine
