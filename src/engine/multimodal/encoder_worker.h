#pragma once

#include <atomic>
#include <list>
#include <map>
#include <mutex>

#include "base/task_queue.h"
#include "loading/executor/encoder_runner.h"

namespace isoline::engine {

// Runs encoder inputs through the encoder on a thread of its own, in the order in which they are
// asked for, and keeps the latest results.
class EncoderWorker {
 public:
  struct Encoding {
    std::atomic<bool> done = false;  // The rest may be read once this is set.
    Matrix features;
    std::optional<std::string> failure;
  };

  // `on_done` is called on that thread.
  EncoderWorker(loading::EncoderRunner& encoder, size_t cache_bytes, std::function<void()> on_done);
  EncoderWorker(const EncoderWorker&) = delete;
  EncoderWorker& operator=(const EncoderWorker&) = delete;
  ~EncoderWorker() { stopping_ = true; }

  // `key` identifies the encoder input and the adapter. Work that nobody holds any more is given
  // up.
  std::shared_ptr<const Encoding> request(const Digest& key,
                                          std::shared_ptr<const media::EncoderInput> encoder_input,
                                          std::shared_ptr<const backends::LoadedAdapter> adapter);
  bool knows(const Digest& key);  // Then a request for it costs nothing.
  void forget_results();
  size_t queries() const { return queries_; }
  size_t hits() const { return hits_; }
  size_t inputs_encoded() const { return encoded_; }

 private:
  struct Order {
    Digest key;
    std::shared_ptr<const media::EncoderInput> encoder_input;
    std::shared_ptr<const backends::LoadedAdapter> adapter;
    std::weak_ptr<Encoding> encoding;
  };

  void encode(const Order& order);
  void finish(const Order& order, Matrix features, std::optional<std::string> failure);

  loading::EncoderRunner& encoder_;
  size_t cache_bytes_;
  std::function<void()> on_done_;
  std::atomic<size_t> queries_ = 0;
  std::atomic<size_t> hits_ = 0;
  std::atomic<size_t> encoded_ = 0;
  std::atomic<bool> stopping_ = false;

  std::mutex mutex_;
  std::map<Digest, std::weak_ptr<Encoding>> known_;
  std::list<std::shared_ptr<Encoding>> kept_;  // The most recently used first.
  TaskQueue orders_{1, SIZE_MAX};
};

}  // namespace isoline::engine
