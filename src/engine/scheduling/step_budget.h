#pragma once

#include <map>
#include <span>
#include <vector>

#include "backends/interface/backend.h"
#include "engine/scheduling/sequence.h"

namespace isoline::engine {

// Divides one step's tokens and outputs between the running sequences. Within a priority:
//
// - Decoding goes first, but one request's takes no more than half the step ahead of prefill.
// - The oldest prefill is sure of half of what is left, so that it never starves.
// - The rest goes to the prompts that are nearest their end, counting their request's earlier ones.
//
// So a short prompt passes a long one, and prompts of equal length are served as they arrived. If
// sequences must be whole, each gets all its tokens or none, and the oldest goes first.
class StepBudget {
 public:
  explicit StepBudget(const backends::Capacity& capacity) : capacity_(capacity) {}

  void clear();
  // The sequence wants its tokens up to `end`. `rank` counts those of its request before it.
  void claim(Sequence& sequence, size_t rank, size_t end);
  void withdraw(const Sequence& sequence);
  // Whether the claims that would go before this sequence's leave it anything.
  bool has_room_for(const Sequence& sequence, size_t rank, size_t computed) const;

  // In the order of their turns.
  std::vector<ScheduledSeq> divide();

 private:
  enum class Phase : uint8_t { kDecode, kPrefill, kSurplusDecode };
  struct Place {
    int64_t priority;
    Phase phase;
    size_t distance;  // In decoding, the rank. In prefill, the tokens to go.
    uint64_t ticket;

    auto operator<=>(const Place&) const = default;
    bool is_peer_of(const Place& other) const {
      return priority == other.priority && phase == other.phase;
    }
  };
  struct Claim {
    Sequence* sequence;
    Place place;
    size_t end;
  };
  struct Room {
    size_t tokens = 0;
    size_t outputs = 0;
  };

  Place place_of(const Sequence& sequence, size_t rank, size_t computed) const;
  ScheduledSeq schedule_within(const Claim& claim, Room room) const;
  void serve(std::span<const Claim> peers, Room& room, std::vector<ScheduledSeq>& plan) const;

  backends::Capacity capacity_;
  std::vector<Claim> claims_;
  std::map<uint64_t, size_t> prefill_by_request_;  // Tokens to go, of the claims so far.
};

}  // namespace isoline::engine
