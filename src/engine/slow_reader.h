#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "base/task_queue.h"
#include "engine/requests/request_state.h"

namespace isoline::engine {

// Chooses the tokens whose grammar masks are slow to find, on threads of its own, so that the other
// sequences keep stepping. Requests take turns, a token each.
class SlowReader {
 public:
  struct Result {
    std::shared_ptr<RequestState> work;
    std::optional<Finish> failure;
    backends::Sample sample;
  };

  explicit SlowReader(std::function<void()> on_done) : on_done_(std::move(on_done)) {}

  // The work must not advance until its result has been taken.
  void add(const std::shared_ptr<RequestState>& work, std::vector<float> row);
  std::vector<Result> take_results();

 private:
  static constexpr size_t kThreads = 4;

  struct Order {
    std::weak_ptr<RequestState> work;
    std::vector<float> row;
  };

  void take_turn(uint64_t request);
  void read_next(uint64_t request);

  std::function<void()> on_done_;
  std::mutex mutex_;
  std::map<uint64_t, std::deque<Order>>
      orders_;  // By request. The first is being read, or is next.
  std::vector<Result> results_;
  TaskQueue threads_{kThreads, SIZE_MAX};
};

}  // namespace isoline::engine
