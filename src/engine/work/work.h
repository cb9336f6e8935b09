#pragma once

#include <optional>

#include "engine/scheduling/sequence.h"
#include "engine/work/sampler.h"

namespace isoline::engine {

// What one request does with the rows that the model gives it.
class Work {
 public:
  // What the row at one position says.
  struct Reading {
    std::optional<TokenId> token;
    std::optional<Logprobs> logprobs;
    std::optional<Finish> failure;
    std::span<const float> row;
    bool is_slow = false;  // It says nothing yet, and needs `read_slowly`.
  };

  explicit Work(Sequence sequence) : sequence_(std::move(sequence)) {}
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  virtual ~Work() = default;

  Sequence& sequence() { return sequence_; }
  const Sequence& sequence() const { return sequence_; }

  // The positions of a step are read in parallel. The row is finite.
  virtual Reading read(size_t position, std::span<const float> row, Sampler& sampler) const = 0;

  // Reads the last position's row, however long that takes. Any thread may call it.
  virtual Reading read_slowly(std::span<const float> row, Sampler& sampler) const {
    return read(sequence_.tokens.size() - 1, row, sampler);
  }

  // Takes the reading of the next position. Inside the prompt there is nothing to tell yet.
  virtual std::optional<Update> advance(Reading reading) = 0;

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
