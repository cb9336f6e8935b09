#pragma once

#include <chrono>
#include <memory>
#include <unordered_map>

#include "base/cancellation.h"
#include "engine/requests/request_state.h"

namespace isoline::engine {

// A request that has been accepted.
struct Job {
  std::shared_ptr<RequestState> work;
  Listener listener;
  Cancellation cancellation;
  size_t unread_prompt;  // Its share of Load::prompt_tokens.
  std::shared_ptr<const Adapter> adapter;
  std::vector<loading::PlacedEncoderInput> encoder_inputs;
  bool is_salted = false;
  size_t prompt_size = 0;
  std::vector<Update> resumed;  // To be posted before any other.
  std::optional<std::chrono::steady_clock::time_point> started;
  size_t failed_steps = 0;
  bool ended = false;     // The listener has had its last update.
  bool deferred = false;  // The next token is being chosen off the engine's thread.
};
using Jobs = std::unordered_map<Sequence*, Job>;

}  // namespace isoline::engine
