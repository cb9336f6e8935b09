#pragma once

#include <chrono>
#include <cstddef>

namespace isoline::api {

// What has happened to one sequence so far.
struct Progress {
  using Time = std::chrono::steady_clock::time_point;

  Time arrived;
  size_t prompt_tokens = 0;
  size_t cached_tokens = 0;
  size_t generated = 0;  // With those that were resumed.
  size_t resumed = 0;
  size_t replica = 0;
  bool begun = false;  // These times are known once it has.
  Time started;        // When it left the queue.
  Time first_update;
  Time last_update;
};

inline double seconds_between(Progress::Time from, Progress::Time to) {
  return std::chrono::duration<double>(to - from).count();
}

}  // namespace isoline::api
