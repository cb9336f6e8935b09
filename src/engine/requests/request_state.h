#pragma once

#include <optional>

#include "engine/requests/sampler.h"
#include "engine/scheduling/sequence.h"

namespace isoline::engine {

// What one request does with the rows that the model gives it.
class RequestState {
 public:
  // What the row at one position says.
  struct SampleResult {
    std::optional<TokenId> token;
    std::optional<Logprobs> logprobs;
    std::optional<Finish> failure;
    std::span<const float> row;
    bool is_slow = false;  // It says nothing yet, and needs `read_slowly`.
  };

  explicit RequestState(Sequence sequence) : sequence_(std::move(sequence)) {}
  RequestState(const RequestState&) = delete;
  RequestState& operator=(const RequestState&) = delete;
  virtual ~RequestState() = default;

  Sequence& sequence() { return sequence_; }
  const Sequence& sequence() const { return sequence_; }

  // The positions of a step are read in parallel. The row is finite.
  virtual SampleResult read(size_t position, std::span<const float> row,
                            Sampler& sampler) const = 0;

  // Reads the last position's row, however long that takes. Any thread may call it.
  virtual SampleResult read_slowly(std::span<const float> row, Sampler& sampler) const {
    return read(sequence_.tokens.size() - 1, row, sampler);
  }

  // Takes the reading of the next position. Inside the prompt there is nothing to tell yet.
  virtual std::optional<Update> advance(SampleResult result) = 0;

  // How many tokens may still follow the next one. None until its reply has begun.
  virtual size_t room_for_drafts() const { return 0; }
  // What `read` would choose after the sequence's drafts, if the model gave these logits.
  virtual std::optional<TokenId> guess(std::span<const float> /*logits*/,
                                       Sampler& /*sampler*/) const {
    return std::nullopt;
  }

 private:
  Sequence sequence_;
};

}  // namespace isoline::engine
