#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "backends/interface/runner.h"
#include "base/error.h"
#include "loading/input/placeholders.h"
#include "loading/input/sampling_params.h"

namespace isoline::engine {

struct Adapter;

// The queue is full. The same request may succeed later.
class Overloaded : public Error {
 public:
  using Error::Error;
};

// The engine has been told to pause or to sleep.
class Paused : public Error {
 public:
  using Error::Error;
};

struct Request {
  std::vector<TokenId> prompt;
  loading::SamplingParams params;
  int64_t priority = 0;    // The lowest goes first, if the engine schedules by priority.
  std::string cache_salt;  // Requests with different salts share no cached prefix.
  std::shared_ptr<const Adapter> adapter;                   // Null for the base model.
  std::vector<loading::PlacedEncoderInput> encoder_inputs;  // In order.
  size_t second_text = SIZE_MAX;  // Where in the prompt the second token type starts.
  bool is_by_token = false;       // A pooling model gives each token's vector, one after another.
  size_t tenant = 0;              // Tenants share no cached prefix or encoder input.
  std::vector<TokenId> resumed;   // The start of the reply, which the client has already.
  bool hands_over = false;        // Its last update waits until its prefix has been offloaded.
};

using backends::Logprob;
using backends::Logprobs;

struct Finish {
  enum class Reason : uint8_t { kStop, kLength, kError, kAbort };

  Reason reason;
  // What stopped it, unless that was the tokenizer's own end of sequence; or the error's message.
  std::variant<std::monostate, TokenId, std::string> detail;
  bool blames_request = false;  // Of an error: the request asked for what cannot be done.

  void throw_if_error() const {
    if (reason == Reason::kError) throw Error(std::get<std::string>(detail));
  }
};

// One token's worth of progress. Errors, embeddings and `prompt_only` come without a token.
struct Update {
  std::optional<TokenId> token;
  std::string text;  // Whole characters that cannot be part of a stop string. Often empty.
  std::optional<Logprobs> logprobs;
  std::vector<Logprobs> prompt_logprobs;  // On the first update, from the prompt's second token on.
  std::optional<Finish> finish;           // On the last.
  std::vector<float> embedding;

  bool is_resumed = false;  // It only repeats a token of Request::resumed, and its text.

  size_t replica = 0;
  size_t cached_tokens = 0;  // Of the prompt.
  size_t loaded_tokens = 0;  // Those of them that had been offloaded.
  size_t preemptions = 0;
  std::chrono::steady_clock::time_point started;  // When the request left the queue.
  std::chrono::steady_clock::time_point made;
};

// For a request that is ended from outside.
inline Update last_update(size_t replica, Finish::Reason reason, std::string message) {
  const auto now = std::chrono::steady_clock::now();
  return {.finish = Finish{reason, std::move(message)},
          .replica = replica,
          .started = now,
          .made = now};
}

// Runs on the engine's thread, or on one that stops the engine, so it should only pass the update
// on. It must not throw.
using Listener = std::function<void(Update)>;

}  // namespace isoline::engine
