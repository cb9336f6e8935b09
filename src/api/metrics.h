#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "engine/engine.h"

namespace isoline::api {

// What has happened to one sequence so far.
struct Progress {
  using Time = std::chrono::steady_clock::time_point;

  Time arrived;
  size_t prompt_tokens = 0;
  size_t cached_tokens = 0;
  size_t generated = 0;
  bool begun = false;  // These two times are known once it has.
  Time first_update;
  Time last_update;
  bool ended = false;
};

// Prometheus metrics under vLLM's names. Any thread may call it.
class Metrics {
 public:
  Metrics(const engine::Engine& engine, const std::string& model_name);
  Metrics(const Metrics&) = delete;
  Metrics& operator=(const Metrics&) = delete;
  ~Metrics();

  // Counts an update, and adds it to `progress`.
  void record(const engine::Update& update, Progress& progress);
  void record_request(size_t n, size_t max_tokens, size_t longest_reply);
  void record_abort();
  void record_rejection();

  std::string text();
  // Logs the throughput since the last call, unless nothing has happened.
  void log_activity();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace isoline::api
