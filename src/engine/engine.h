#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "engine/generation.h"
#include "engine/runtime.h"

namespace isoline::engine {

// Shared between whoever waits for requests and the engine that runs them. Copies are one.
class Cancellation {
 public:
  void cancel() const { *cancelled_ = true; }
  bool cancelled() const { return *cancelled_; }

 private:
  std::shared_ptr<std::atomic<bool>> cancelled_ = std::make_shared<std::atomic<bool>>(false);
};

// Serves requests from any number of threads, batching them continuously on a thread of its own.
class Engine {
 public:
  // The engine has the runtime's backend and threads to itself for as long as it lives.
  explicit Engine(Runtime& runtime);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();  // Requests in flight end with an error.

  const Runtime& runtime() const { return runtime_; }

  // Throws the InputError that submit would.
  void validate(const Request& request) const;

  // After a cancellation, work stops within a step and the listener hears nothing more.
  void submit(Request request, Listener listener, Cancellation cancellation = {});

 private:
  struct Job {
    Generation generation;
    Listener listener;
    Cancellation cancellation;
  };

  struct Output {
    Sequence* sequence;
    size_t position;
    Generation::Reading reading;
  };

  void serve();
  bool take_arrivals();
  void drop_cancelled();
  void run_step();
  void report_preemptions();
  void deliver(Sequence* sequence, Update update);

  Runtime& runtime_;
  uint64_t base_seed_;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::unique_ptr<Job>> arrivals_;
  bool stopping_ = false;
  std::atomic<uint64_t> submitted_ = 0;

  // The engine's thread alone touches these.
  Scheduler scheduler_;
  std::unordered_map<Sequence*, std::unique_ptr<Job>> jobs_;
  std::vector<Sampler> samplers_;  // By thread.
  backends::Step step_;
  std::vector<Output> outputs_;
  size_t next_preemption_report_ = 1;

  std::thread thread_;
};

}  // namespace isoline::engine
