#pragma once

#include <atomic>

#include "engine/job.h"
#include "loading/executor/served_model.h"

namespace isoline::engine {

// Decides which requests the engine takes, and makes jobs of them. It runs on the callers' threads.
class Admission {
 public:
  explicit Admission(const loading::ServedModel& model);

  // Throws an InputError if the model can never serve it.
  void validate(const Request& request) const;
  // Throws Overloaded if this many cannot join those in flight, and their prompts' unread tokens.
  void check_room(size_t requests, size_t in_flight, size_t prompt_tokens) const;
  // The request must be valid. Throws an InputError if no reply could start with its resumed
  // tokens.
  Job make_job(Request request, Listener listener, const Cancellation& cancellation);
  // For a request that has none. It is small enough for any reader of JSON.
  int64_t draw_seed();

 private:
  std::unique_ptr<RequestState> make_work(Request request);

  const loading::ServedModel& model_;
  uint64_t base_seed_;
  std::atomic<uint64_t> submitted_ = 0;
};

}  // namespace isoline::engine
