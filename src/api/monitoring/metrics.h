#pragma once

#include <memory>
#include <string>

#include "api/monitoring/progress.h"
#include "engine/replicas/engine_group.h"

namespace isoline::api {

// An HTTP request that is over.
struct HttpSample {
  std::string route;
  std::string method;
  int status;
  double seconds;
  size_t request_bytes;
  size_t response_bytes;
};

// Prometheus metrics under vLLM's names. Any thread may call it.
class Metrics {
 public:
  Metrics(const engine::EngineGroup& engine, const std::string& model_name);
  Metrics(const Metrics&) = delete;
  Metrics& operator=(const Metrics&) = delete;
  ~Metrics();

  // Counts an update, and adds it to `progress`.
  void record(const engine::Update& update, Progress& progress);
  void record_request(size_t replica, size_t n, size_t max_tokens, size_t longest_reply);
  void record_abort(size_t replica);
  void record_rejection();
  void record_http(const HttpSample& sample);

  std::string text();
  // Logs the throughput since the last call, unless nothing has happened.
  void log_activity();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace isoline::api
