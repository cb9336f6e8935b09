#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include "engine/request.h"

namespace isoline::engine {

// Lets a thread wait for the updates of a request.
class UpdateQueue {
 public:
  // The listener may outlive the queue.
  Listener listener() const {
    return [state = state_](Update update) {
      const std::lock_guard lock(state->mutex);
      state->updates.push_back(std::move(update));
      state->arrived.notify_one();
    };
  }

  // None if the time runs out first.
  std::optional<Update> pop_within(std::chrono::milliseconds time) {
    std::unique_lock lock(state_->mutex);
    if (!state_->arrived.wait_for(lock, time, [&] { return !state_->updates.empty(); })) return {};
    Update update = std::move(state_->updates.front());
    state_->updates.pop_front();
    return update;
  }

  Update pop() {
    while (true) {
      if (std::optional<Update> update = pop_within(std::chrono::hours(1))) {
        return *std::move(update);
      }
    }
  }

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable arrived;
    std::deque<Update> updates;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace isoline::engine
