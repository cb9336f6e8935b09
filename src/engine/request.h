#pragma once

#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/error.h"
#include "engine/sampling_params.h"

namespace isoline::engine {

struct Request {
  std::vector<TokenId> prompt;
  SamplingParams params;
};

// Under the model's own distribution, before temperature and penalties.
struct Logprob {
  TokenId token;
  float logprob;
  size_t rank;  // From 1.
};

struct Logprobs {
  Logprob chosen;
  std::vector<Logprob> top;  // The likeliest first.
};

struct Finish {
  enum class Reason : uint8_t { kStop, kLength, kError };

  Reason reason;
  // What stopped it, unless that was the tokenizer's own end of sequence; or the error's message.
  std::variant<std::monostate, TokenId, std::string> detail;

  void throw_if_error() const {
    if (reason == Reason::kError) throw Error(std::get<std::string>(detail));
  }
};

// One token's worth of progress. Only an error comes without a token.
struct Update {
  std::optional<TokenId> token;
  std::string text;  // Whole characters that cannot be part of a stop string. Often empty.
  std::optional<Logprobs> logprobs;
  std::vector<Logprobs> prompt_logprobs;  // On the first update, from the prompt's second token on.
  std::optional<Finish> finish;           // On the last.
};

// Runs on the engine's thread, so it should only pass the update on. It must not throw.
using Listener = std::function<void(Update)>;

}  // namespace isoline::engine
