#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "base/json_fields.h"
#include "loading/options.h"

namespace isoline::engine {

// One replica's ZeroMQ sockets for KV events, with vLLM's framing. Any thread may call it, and no
// call waits for a subscriber.
class EventPublisher {
 public:
  // Each replica's ports are one above those of the one before. Fails if one cannot be used.
  EventPublisher(loading::KvEventsOptions options, size_t replica);
  EventPublisher(const EventPublisher&) = delete;
  EventPublisher& operator=(const EventPublisher&) = delete;
  ~EventPublisher();

  const loading::KvEventsOptions& options() const { return options_; }  // With its own endpoints.
  void publish(Json events);

 private:
  using Handle = std::unique_ptr<void, int (*)(void*)>;

  Handle make_socket(int type, int most_queued);
  void serve_replays();

  loading::KvEventsOptions options_;
  size_t replica_;
  Handle context_;
  Handle publisher_;
  Handle replayer_;
  std::mutex mutex_;
  uint64_t batches_ = 0;
  std::deque<std::shared_ptr<const std::string>> latest_;  // For replays.
  std::jthread replays_;
};

}  // namespace isoline::engine
