#include "engine/scheduling/step_budget.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace isoline::engine {

StepBudget::Place StepBudget::place_of(const Sequence& sequence, size_t rank,
                                       size_t computed) const {
  const size_t remaining = sequence.length() - computed;
  if (remaining <= 1 && !capacity_.whole_sequences) {
    const Phase phase = 2 * rank < capacity_.tokens ? Phase::kDecode : Phase::kSurplusDecode;
    return {sequence.priority, phase, rank, sequence.ticket};
  }
  const auto siblings = prefill_by_request_.find(sequence.request);
  const size_t earlier = siblings != prefill_by_request_.end() ? siblings->second : 0;
  return {sequence.priority, Phase::kPrefill, earlier + remaining, sequence.ticket};
}

void StepBudget::clear() {
  claims_.clear();
  prefill_by_request_.clear();
}

void StepBudget::claim(Sequence& sequence, size_t rank, size_t end) {
  if (end == sequence.computed) return;
  const Place place = place_of(sequence, rank, sequence.computed);
  claims_.push_back({&sequence, place, end});
  if (place.phase == Phase::kPrefill && sequence.request != 0)
    prefill_by_request_[sequence.request] = place.distance;
}

void StepBudget::withdraw(const Sequence& sequence) {
  std::erase_if(claims_, [&](const Claim& claim) { return claim.sequence == &sequence; });
}

bool StepBudget::has_room_for(const Sequence& sequence, size_t rank, size_t computed) const {
  const Place place = place_of(sequence, rank, computed);
  // The oldest is sure of its half, however many of its peers are nearer their end.
  const bool is_oldest = std::ranges::none_of(claims_, [&](const Claim& claim) {
    return place.is_peer_of(claim.place) && claim.place.ticket < place.ticket;
  });
  size_t claimed = 0;
  for (const Claim& claim : claims_) {
    if (is_oldest && place.is_peer_of(claim.place)) continue;
    if (claim.place < place) claimed += claim.end - claim.sequence->computed;
  }
  return claimed < capacity_.tokens;
}

ScheduledSeq StepBudget::schedule_within(const Claim& claim, Room room) const {
  const size_t first = claim.sequence->computed;
  if (capacity_.whole_sequences && claim.end > room.tokens) return {claim.sequence, first, 0, 0};
  const size_t first_output = std::max(first, claim.sequence->first_output);
  const size_t most = std::min({claim.end, first + room.tokens, first_output + room.outputs});
  const size_t end = std::max(first, claim.sequence->image_around(most).first);
  return {claim.sequence, first, end - first, end - std::min(end, first_output)};
}

// The oldest's half is held back until its turn.
void StepBudget::serve(std::span<const Claim> peers, Room& room,
                       std::vector<ScheduledSeq>& plan) const {
  const Claim& oldest =
      *std::ranges::min_element(peers, {}, [](const Claim& claim) { return claim.place.ticket; });
  ScheduledSeq held = schedule_within(
      oldest,
      capacity_.whole_sequences ? room : Room{ceil_div(room.tokens, 2), ceil_div(room.outputs, 2)});
  if (held.length == 0) held = schedule_within(oldest, room);  // An image may need more than half.
  for (const Claim& claim : peers) {
    if (&claim == &oldest) held = {};
    const ScheduledSeq scheduled =
        schedule_within(claim, {room.tokens - held.length, room.outputs - held.outputs});
    if (scheduled.length > 0) plan.push_back(scheduled);
    room = {room.tokens - scheduled.length, room.outputs - scheduled.outputs};
  }
}

std::vector<ScheduledSeq> StepBudget::divide() {
  std::ranges::sort(claims_, {}, &Claim::place);
  std::vector<ScheduledSeq> plan;
  Room room{capacity_.tokens, capacity_.outputs};
  for (auto first = claims_.begin(); first != claims_.end();) {
    const auto end = std::find_if(first, claims_.end(), [&](const Claim& claim) {
      return !claim.place.is_peer_of(first->place);
    });
    serve({first, end}, room, plan);
    first = end;
  }
  std::ranges::sort(plan, ByTurn(), &ScheduledSeq::sequence);
  return plan;
}

}  // namespace isoline::engine
