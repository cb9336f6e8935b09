#pragma once

#include <condition_variable>
#include <future>
#include <memory>
#include <mutex>
#include <thread>

#include "base/stopwatch.h"
#include "engine/admission.h"
#include "engine/batch.h"
#include "engine/load.h"
#include "engine/multimodal/encoder_cache_manager.h"
#include "engine/offload/offloader.h"
#include "engine/scheduling/scheduler.h"
#include "engine/speculation/speculator.h"

namespace isoline::engine {

class CacheEvents;
class EventPublisher;

// What an engine has of the group that it is a replica in.
struct EngineLinks {
  size_t replica = 0;
  std::shared_ptr<const PrefixStore> prefix_store;  // Either may be null.
  EventPublisher* events = nullptr;
  // Is offered the jobs of a step that has failed, and takes those that can go on elsewhere.
  std::function<void(std::vector<Job>&)> fail_over;
};

// Serves jobs from any number of threads, batching them continuously on a thread of its own.
class Engine {
 public:
  // The engine has the executor's backend and threads to itself for as long as it lives.
  explicit Engine(loading::Executor& executor, EngineLinks links = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();  // Jobs in flight end with an error, and the cache is offloaded.

  AdapterStore& adapters() { return adapters_; }
  // Whoever has had a request's last update no longer sees that request here.
  Load load() const;

  // Why requests cannot be served now, if they cannot.
  std::optional<std::string> failure() const;

  // After a job's cancellation, work stops within a step and its listener hears nothing more.
  void add(std::vector<Job> jobs);
  // Gives the jobs back between two steps. Any engine can go on with them, to the same replies.
  std::vector<Job> take_back();

  // Forgets the cached prefixes, before any request that is submitted after this runs.
  void reset_prefix_cache();

 private:
  SchedulingRules scheduling_rules();
  void wake_up();
  void attempt(const std::function<void()>& work);
  void fail_jobs(const std::string& message, bool can_go_on);
  std::vector<Job> evacuate();
  void forget_prefixes();
  void admit(Job arrival);
  void wind_down();
  void serve();
  void on_idle();
  bool has_news() const;  // With the mutex held.
  void prefault_blocks(std::unique_lock<std::mutex>& lock);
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
  Job retire(Job& job);
  void deliver();

  // A last update that waits for its sequence's saves.
  struct HandOver {
    std::weak_ptr<void> saves;
    Listener listener;
    Update update;
  };

  loading::Executor& executor_;
  EngineLinks links_;
  loading::ServedModel model_ = executor_.served();

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Job> arrivals_;
  Load load_;
  std::optional<std::string> step_failure_;  // Of the last step.
  std::optional<std::promise<std::vector<Job>>> taking_back_;
  bool woken_ = false;  // An adapter, an encoder input, a deferred token or a transfer has come.
  bool resetting_ = false;
  bool stopping_ = false;

  AdapterStore adapters_;

  // The engine's thread alone touches these.
  AdapterFeed adapter_feed_;
  std::unique_ptr<EncoderCacheManager> encoder_cache_;  // Null without an encoder.
  Scheduler scheduler_;
  std::unique_ptr<Speculator> speculator_;  // May be null.
  Jobs jobs_;
  std::unique_ptr<Offloader> offloader_;  // Either may be null.
  std::unique_ptr<CacheEvents> events_;
  SlowReader slow_reader_;
  bool overlaps_steps_;
  std::unique_ptr<Batch> in_flight_;   // Submitted, with its samples asked for but not yet read.
  std::unique_lock<std::mutex> turn_;  // At the backend, for as long as a step is in flight.
  uint64_t steps_ = 0;                 // That have been submitted.
  Totals totals_;
  Stopwatch step_time_;
  bool has_new_drafts_ = false;
  bool stalled_ = false;  // All jobs wait for one of the things that wake it.
  std::list<HandOver> hand_overs_;
  std::vector<std::pair<Listener, Update>> outbox_;
  size_t prompt_tokens_read_ = 0;  // Since load_ was brought up to date.
  size_t blocks_used_before_ = 0;  // Ever, when the engine was last idle.
  size_t next_preemption_report_ = 1;

  std::thread thread_;
};

}  // namespace isoline::engine
