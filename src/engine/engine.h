#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "base/stopwatch.h"
#include "engine/admission.h"
#include "engine/batch.h"
#include "engine/multimodal/encoder_cache_manager.h"
#include "engine/scheduling/scheduler.h"
#include "engine/speculation/speculator.h"

namespace isoline::engine {

struct Load {
  size_t running = 0;
  size_t waiting = 0;
  size_t prompt_tokens = 0;  // Of the requests that have had no update yet.
  size_t blocks_held = 0;
  size_t preemptions = 0;  // This count and the next two only grow.
  size_t inputs_encoded = 0;
  DraftCounts drafts;
  std::set<std::string> running_adapters;
  std::set<std::string> waiting_adapters;

  size_t in_flight() const { return running + waiting; }
};

// Serves requests from any number of threads, batching them continuously on a thread of its own.
class Engine {
 public:
  // The engine has the executor's backend and threads to itself for as long as it lives. It loads
  // the adapters that the options name.
  explicit Engine(loading::Executor& executor);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();  // Requests in flight end with an error.

  const loading::Executor& executor() const { return executor_; }
  AdapterStore& adapters() { return adapters_; }
  // Whoever has had a request's last update no longer sees that request here.
  Load load() const;

  // Why requests cannot be served now, if they cannot.
  std::optional<std::string> failure() const;

  // Throws what submitting this many would.
  void check_room(size_t requests) const;

  // After a cancellation, work stops within a step and the listener hears nothing more.
  void submit(Request request, Listener listener, const Cancellation& cancellation = {});
  // Takes all of them, or none.
  void submit_all(std::vector<std::pair<Request, Listener>> requests,
                  const Cancellation& cancellation);

  // Forgets the cached prefixes, before any request that is submitted after this runs.
  void reset_prefix_cache();

 private:
  SchedulingRules scheduling_rules();
  void wake_up();
  void serve();
  void on_idle();
  bool take_arrivals();
  Job make_probe();
  void set_step_failure(std::optional<std::string> message);
  void drop_cancelled();
  void post_deferred();
  void run_step();
  bool may_run_ahead() const;
  std::unique_ptr<Batch> plan_step();
  void read(Batch& batch);
  void finish_in_flight();
  void retire_ended(const Batch& batch);
  void end_failed(const Failures& failures, const Batch& planned);
  void report_preemptions();
  void post(Sequence* sequence, Update update);
  void end_with_error(Sequence* sequence, std::string message);
  void retire(Job& job);
  void deliver();

  loading::Executor& executor_;
  Admission admission_;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Job> arrivals_;
  Load load_;
  std::optional<std::string> step_failure_;  // Of the last step.
  uint64_t requests_ = 0;                    // So far.
  bool woken_ = false;  // An adapter, an encoder input or a deferred token has come.
  bool resetting_ = false;
  bool stopping_ = false;

  AdapterStore adapters_;

  // The engine's thread alone touches these.
  AdapterFeed adapter_feed_;
  std::unique_ptr<EncoderCacheManager> encoder_cache_;  // Null without an encoder.
  Scheduler scheduler_;
  std::unique_ptr<Speculator> speculator_;  // May be null.
  Jobs jobs_;
  SlowReader slow_reader_;
  bool overlaps_steps_;
  std::unique_ptr<Batch> in_flight_;   // Submitted, with its samples asked for but not yet read.
  std::unique_lock<std::mutex> turn_;  // At the backend, for as long as a step is in flight.
  Stopwatch step_time_;
  bool has_new_drafts_ = false;
  bool stalled_ = false;  // All jobs wait for an adapter, an encoder input or a deferred token.
  std::vector<std::pair<Listener, Update>> outbox_;
  size_t prompt_tokens_read_ = 0;  // Since load_ was brought up to date.
  size_t next_preemption_report_ = 1;

  std::thread thread_;
};

}  // namespace isoline::engine
