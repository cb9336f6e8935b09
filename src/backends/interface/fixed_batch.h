#pragma once

#include <functional>
#include <span>
#include <vector>

#include "backends/interface/backend.h"

namespace isoline::backends {

// Drives a backend without a scheduler, for checks and benchmarks: a fixed number of sequences that
// grow in lockstep. It takes the whole cache for its own.
class FixedBatch {
 public:
  enum class Wanted : uint8_t { kLast, kAll };  // Which of the new tokens to compute logits for.

  // Either may be empty.
  struct Hooks {
    std::function<void(size_t sequence, size_t position, std::span<const float> logits)> on_logits;
    std::function<void(const Trace& trace, const Step& step)> on_trace;
    bool only_watches = false;     // See Backend::run_watched.
    std::optional<size_t> bucket;  // See Step::bucket.
    // As in async scheduling, a step may still be running until the next one or `finish`.
    bool runs_ahead = false;
  };

  // Fails if the cache cannot hold the sequences at their full length.
  static void check_fits(const Capacity& capacity, size_t sequences, size_t max_length);

  // Fails likewise.
  FixedBatch(Backend& backend, const Capacity& capacity, size_t sequences, size_t max_length);

  size_t size() const { return blocks_.size(); }
  size_t length() const { return length_; }
  // Shares these out, each to a stretch of the sequences.
  void use_adapters(std::vector<const LoadedAdapter*> adapters) { adapters_ = std::move(adapters); }
  // Forgets the tokens from `length` on. Unless that is 0 or can_rewind(), what follows is good
  // only for timing: a recurrent state forgets all or nothing, and a window reuses its blocks.
  void rewind(size_t length) { length_ = length; }
  bool can_rewind() const {
    return capacity_.state_blocks == 0 &&
           capacity_.blocks_for(max_length_) == capacity_.table_size(max_length_);
  }

  // Appends as many tokens to each sequence, in as few steps as the backend's capacity allows.
  void append(std::span<const std::vector<TokenId>> tokens, Wanted wanted, const Hooks& hooks);
  void finish();

 private:
  void run_step(const Hooks& hooks);

  Backend& backend_;
  Capacity capacity_;
  size_t max_length_;
  std::vector<std::vector<BlockId>> blocks_;
  std::vector<const LoadedAdapter*> adapters_;
  size_t length_ = 0;
  bool is_running_ = false;
  Step step_;
  std::vector<std::pair<size_t, size_t>> outputs_;  // Sequence and position.
};

}  // namespace isoline::backends
