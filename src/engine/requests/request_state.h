#pragma once

#include <optional>

#include "engine/request.h"
#include "engine/scheduling/sequence.h"

namespace isoline::engine {

// What one request does with the rows that the model gives it.
class RequestState {
 public:
  // How the row at one position is to be sampled.
  struct SamplePlan {
    backends::SampleSpec spec;
    std::optional<Finish> failure;
    bool is_slow = false;  // The grammar's mask needs a call that is not hurried.
    bool goes_on = false;  // The token will be fed back, unless it is one that ends the reply.
  };

  explicit RequestState(Sequence sequence) : sequence_(std::move(sequence)) {}
  RequestState(const RequestState&) = delete;
  RequestState& operator=(const RequestState&) = delete;
  virtual ~RequestState() = default;

  Sequence& sequence() { return sequence_; }
  const Sequence& sequence() const { return sequence_; }

  // Any thread may call it, and for the positions of one step, several at once.
  virtual SamplePlan plan(size_t position, bool is_hurried) const = 0;

  // Takes the next position's sample, whose row was finite. Inside the prompt there is no update.
  virtual std::optional<Update> advance(backends::Sample sample) = 0;

  // By position, what is added to each token's embedding; or nothing.
  virtual std::span<const float* const> features() const { return {}; }

  // How many tokens may still follow the next one. None until its reply has begun.
  virtual size_t room_for_drafts() const { return 0; }
  // How the token after the sequence's drafts would be sampled.
  virtual backends::SampleSpec plan_draft() const { return {}; }

 private:
  Sequence sequence_;
};

}  // namespace isoline::engine
