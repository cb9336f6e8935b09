#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <unordered_map>

#include "engine/work/work.h"

namespace isoline::engine {

// Shared between whoever waits for requests and the engine that runs them. Copies are one.
class Cancellation {
 public:
  void cancel() const { *cancelled_ = true; }
  bool cancelled() const { return *cancelled_; }

 private:
  std::shared_ptr<std::atomic<bool>> cancelled_ = std::make_shared<std::atomic<bool>>(false);
};

// A request that has been accepted.
struct Job {
  std::unique_ptr<Work> work;
  Listener listener;
  Cancellation cancellation;
  size_t unread_prompt;  // Its share of Load::prompt_tokens.
  std::shared_ptr<const Adapter> adapter;
  std::vector<PlacedPicture> pictures;
  std::optional<std::chrono::steady_clock::time_point> started;
  bool ended = false;  // It has had its last update.
};
using Jobs = std::unordered_map<Sequence*, Job>;

}  // namespace isoline::engine
