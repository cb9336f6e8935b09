#pragma once

#include <chrono>
#include <functional>
#include <thread>

#include "base/error.h"
#include "base/log.h"

namespace isoline::hub {

// The hub did not answer, or is Busy. Trying again may help.
class Unreachable : public Error {
 public:
  explicit Unreachable(const std::string& message, std::chrono::seconds pause = {})
      : Error(message), pause_(pause) {}

  // What the hub asked for, or zero.
  std::chrono::seconds pause() const { return pause_; }

 private:
  std::chrono::seconds pause_;
};

// The hub answered that it is in trouble, or that it has been asked too often.
class Busy : public Unreachable {
 public:
  using Unreachable::Unreachable;
};

// Calls `action` again if it throws a `Failure`. `progress` tells whether a failed call achieved
// anything.
template <typename Failure = Unreachable, typename Action>
auto with_retries(const Action& action, const std::function<size_t()>& progress = {}) {
  using namespace std::chrono_literals;
  constexpr int kAttempts = 4;          // In a row without progress.
  constexpr auto kLongestPause = 300s;  // The window of the hub's rate limits.
  size_t furthest = progress ? progress() : 0;
  for (int failures = 0;;) {
    try {
      return action();
    } catch (const Failure& error) {
      if (progress && progress() > furthest) {
        failures = 0;
        furthest = progress();
      }
      if (++failures == kAttempts || error.pause() > kLongestPause) throw;
      log::warning("{}; trying again", error.what());
      // The hub rounds to whole seconds.
      std::this_thread::sleep_for(error.pause() > 0s ? error.pause() + 1000ms
                                                     : 250ms * (1 << (failures - 1)));
    }
  }
}

}  // namespace isoline::hub
