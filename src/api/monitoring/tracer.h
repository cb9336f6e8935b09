#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "api/monitoring/progress.h"
#include "api/monitoring/span.h"
#include "api/settings.h"
#include "engine/request.h"

namespace isoline::api {

// vLLM's llm_request span, for a sequence that has ended.
Span request_span(TraceContext context, const std::string& id,
                  const loading::SamplingParams& params, size_t n, const Progress& progress);

// Sends spans to an OTLP collector in batches, on a thread of its own. While the collector is down
// they are dropped.
class Tracer {
 public:
  explicit Tracer(TracingSettings settings);

  void add(Span span);  // It never waits.

 private:
  void send_batches(const std::stop_token& stop);
  std::optional<std::string> send(std::string message) const;

  TracingSettings settings_;
  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::vector<Span> spans_;
  std::jthread thread_;
};

}  // namespace isoline::api
