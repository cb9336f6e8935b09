#include "engine/speculation/speculator.h"

#include <algorithm>

#include "base/stopwatch.h"

namespace isoline::engine {
namespace {

// The share of its time that the engine spends to find out whether one more draft would pay.
constexpr double kLearningShare = 0.01;

}  // namespace

std::unique_ptr<Speculator> Speculator::make(Runtime& runtime) {
  using enum SpeculationOptions::Method;
  const Options& options = runtime.options();
  if (runtime.source().pooling) return nullptr;
  std::unique_ptr<Drafter> drafter;
  if (options.speculates_by(kNgram)) drafter = make_lookup(options.speculation);
  if (options.speculates_by(kDraftModel)) drafter = make_draft_model(runtime);
  if (options.speculates_by(kMtp)) drafter = make_predictor(runtime);
  if (!drafter) return nullptr;
  return std::make_unique<Speculator>(options.speculation, std::move(drafter));
}

void Speculator::follow(const backends::Step& step, double seconds, std::span<Ask> asks) {
  take_stock(seconds + drafting_seconds_, asks);
  const Stopwatch stopwatch;
  const std::optional<double> price = prices_.quote(asks.size());
  for (Ask& ask : asks) {
    ask.sequence().drafts.clear();
    if (ask.drafts > 0) ask.drafts = decide(ask, price);
  }
  drafter_->draft(step, asks);
  for (const Ask& ask : asks) {
    if (ask.drafts == 0) continue;
    std::vector<TokenId>& drafts = ask.sequence().drafts;
    Track& track = tracks_[&ask.sequence()];
    track.drafts = drafts;
    track.position = ask.sequence().tokens.size();
    drafts.resize(std::min(drafts.size(), track.worthwhile));
  }
  drafting_seconds_ = stopwatch.seconds();
}

void Speculator::take_stock(double seconds, std::span<const Ask> asks) {
  size_t extra = 0;
  bool only_decodes = !asks.empty();
  for (const Ask& ask : asks) {
    const Slice& slice = ask.slice;
    extra += slice.length - 1;
    // A recurrent model may also be computing again the drafts that it took.
    only_decodes &= tracks_.contains(slice.sequence) && slice.outputs > 0 &&
                    slice.length - slice.drafts <= options_.most_drafts();
    if (slice.drafts == 0) continue;
    ++counts_.rounds;
    counts_.checked += slice.drafts;
    const size_t end = slice.end_of_tokens();
    counts_.taken += std::max(slice.sequence->tokens.size() - 1, end) - end;
  }
  if (only_decodes) prices_.record(asks.size(), extra, seconds);
}

// Returns how many drafts to make. Those beyond the worthwhile ones are only to learn from.
size_t Speculator::decide(const Ask& ask, std::optional<double> price) {
  const Sequence& sequence = ask.sequence();
  const size_t most = std::min(ask.drafts, options_.most_drafts());
  Track& track = tracks_.try_emplace(&sequence, Track{usual_odds_}).first->second;
  for (Odds* odds : {&track.odds, &usual_odds_}) {
    odds->learn(track.evidence, track.drafts, std::span(sequence.tokens).subspan(track.position));
  }
  track.drafts.clear();
  track.evidence = drafter_->evidence(sequence);
  if (!options_.adaptive) return track.worthwhile = most;

  track.worthwhile = price ? track.odds.worthwhile(track.evidence, *price, most) : 0;
  if (drafter_->is_free()) return most;
  savings_ += kLearningShare;
  if (price && track.worthwhile < most && savings_ >= *price) {
    savings_ = 0;
    ++track.worthwhile;
  }
  return track.worthwhile;
}

void Speculator::forget(const Sequence& sequence) {
  tracks_.erase(&sequence);
  drafter_->forget(sequence);
}

}  // namespace isoline::engine
