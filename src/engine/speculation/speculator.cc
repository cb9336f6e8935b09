#include "engine/speculation/speculator.h"

#include <algorithm>

#include "base/stopwatch.h"

namespace isoline::engine {
namespace {

// The share of its time that the engine spends to find out whether one more draft would pay.
constexpr double kLearningShare = 0.01;

}  // namespace

std::unique_ptr<Speculator> Speculator::make(loading::Executor& executor) {
  using enum loading::SpeculationOptions::Method;
  const loading::Options& options = executor.options();
  if (executor.source().pooling) return nullptr;
  std::unique_ptr<Drafter> drafter;
  if (options.speculates_by(kNgram)) drafter = make_lookup(options.speculation);
  if (options.speculates_by(kDraftModel)) drafter = make_draft_model(executor);
  if (options.speculates_by(kMtp)) drafter = make_mtp_head(executor);
  if (!drafter) return nullptr;
  return std::make_unique<Speculator>(options.speculation, std::move(drafter));
}

void Speculator::follow(const backends::Step& step, double seconds,
                        std::span<DraftRequest> requests) {
  record_step(seconds + drafting_seconds_, requests);
  const Stopwatch stopwatch;
  const std::optional<double> price = costs_.quote(requests.size());
  for (DraftRequest& request : requests) {
    request.sequence().drafts.clear();
    if (request.drafts > 0) request.drafts = decide(request, price);
  }
  drafter_->draft(step, requests);
  for (const DraftRequest& request : requests) {
    if (request.drafts == 0) continue;
    std::vector<TokenId>& drafts = request.sequence().drafts;
    Track& track = tracks_[&request.sequence()];
    track.drafts = drafts;
    track.position = request.sequence().tokens.size();
    drafts.resize(std::min(drafts.size(), track.worthwhile));
  }
  drafting_seconds_ = stopwatch.seconds();
}

void Speculator::record_step(double seconds, std::span<const DraftRequest> requests) {
  size_t extra = 0;
  bool only_decodes = !requests.empty();
  for (const DraftRequest& request : requests) {
    const ScheduledSeq& scheduled = request.scheduled;
    extra += scheduled.length - 1;
    // A recurrent model may also be computing again the drafts that it took.
    only_decodes &= tracks_.contains(scheduled.sequence) && scheduled.outputs > 0 &&
                    scheduled.length - scheduled.drafts <= options_.most_drafts();
    if (scheduled.drafts == 0) continue;
    ++counts_.rounds;
    counts_.checked += scheduled.drafts;
    const size_t end = scheduled.end_of_tokens();
    const size_t taken = std::max(scheduled.sequence->tokens.size() - 1, end) - end;
    counts_.taken += taken;
    for (size_t i = 0; i < std::min(taken, counts_.taken_by_position.size()); ++i)
      ++counts_.taken_by_position[i];
  }
  if (only_decodes) costs_.record(requests.size(), extra, seconds);
}

// Returns how many drafts to make. Those beyond the worthwhile ones are only to learn from.
size_t Speculator::decide(const DraftRequest& request, std::optional<double> price) {
  const Sequence& sequence = request.sequence();
  const size_t most = std::min(request.drafts, options_.most_drafts());
  Track& track = tracks_.try_emplace(&sequence, Track{usual_acceptance_}).first->second;
  for (AcceptanceEstimator* acceptance : {&track.acceptance, &usual_acceptance_}) {
    acceptance->learn(track.evidence, track.drafts,
                      std::span(sequence.tokens).subspan(track.position));
  }
  track.drafts.clear();
  track.evidence = drafter_->evidence(sequence);
  if (!options_.adaptive) return track.worthwhile = most;

  track.worthwhile = price ? track.acceptance.worthwhile(track.evidence, *price, most) : 0;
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
