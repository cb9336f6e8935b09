#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "engine/adapter_store.h"
#include "engine/picture_feed.h"
#include "engine/runtime.h"
#include "engine/scheduler.h"
#include "engine/speculation/speculator.h"
#include "engine/work.h"

namespace isoline::engine {

// Shared between whoever waits for requests and the engine that runs them. Copies are one.
class Cancellation {
 public:
  void cancel() const { *cancelled_ = true; }
  bool cancelled() const { return *cancelled_; }

 private:
  std::shared_ptr<std::atomic<bool>> cancelled_ = std::make_shared<std::atomic<bool>>(false);
};

struct Load {
  size_t running = 0;
  size_t waiting = 0;
  size_t prompt_tokens = 0;  // Of the requests that have had no update yet.
  size_t blocks_held = 0;
  size_t preemptions = 0;       // So far.
  size_t pictures_encoded = 0;  // Likewise.
  DraftCounts drafts;           // Likewise.
  std::set<std::string> running_adapters;
  std::set<std::string> waiting_adapters;
};

// Serves requests from any number of threads, batching them continuously on a thread of its own.
class Engine {
 public:
  // The engine has the runtime's backend and threads to itself for as long as it lives. It loads
  // the adapters that the options name.
  explicit Engine(Runtime& runtime);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();  // Requests in flight end with an error.

  const Runtime& runtime() const { return runtime_; }
  AdapterStore& adapters() { return adapters_; }
  // Whoever has had a request's last update no longer sees that request here.
  Load load() const;

  // These throw what submit would.
  void validate(const Request& request) const;
  void check_room(size_t requests) const;

  // After a cancellation, work stops within a step and the listener hears nothing more.
  void submit(Request request, Listener listener, const Cancellation& cancellation = {});
  // Takes all of them, or none.
  void submit_all(std::vector<std::pair<Request, Listener>> requests,
                  const Cancellation& cancellation);

  // Forgets the cached prefixes, before any request that is submitted after this runs.
  void reset_prefix_cache();

 private:
  using Clock = std::chrono::steady_clock;

  struct Job {
    std::unique_ptr<Work> work;
    Listener listener;
    Cancellation cancellation;
    size_t unread_prompt;  // Its share of Load::prompt_tokens.
    AdapterPtr adapter;
    std::vector<PlacedPicture> pictures;
    std::optional<Clock::time_point> started;
    bool ended = false;  // It has had its last update.
  };

  struct Output {
    Sequence* sequence;
    size_t position;
    size_t row;
    std::span<const TokenId> drafts;  // The next rows are theirs.
    Work::Reading reading;
  };

  std::unique_ptr<Work> make_work(Request request);
  void check_room(const Load& load, size_t requests) const;
  void serve();
  bool take_arrivals();
  void drop_cancelled();
  SchedulingRules scheduling_rules();
  void keep_ready(std::vector<AdapterId>& adapters);
  void nudge();
  void fail_for_adapters();
  void fail_for_pictures();
  void plan_step();
  void run_step();
  void read_rows(const MatrixView& rows);
  void speculate(double seconds);
  void report_preemptions();
  void post(Sequence* sequence, Update update);
  void end_with_error(Sequence* sequence, std::string message);
  void retire(Job& job);
  void deliver();

  Runtime& runtime_;
  uint64_t base_seed_;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Job> arrivals_;
  Load load_;
  bool nudged_ = false;  // An adapter or a picture has come.
  bool resetting_ = false;
  bool stopping_ = false;
  std::atomic<uint64_t> submitted_ = 0;

  AdapterStore adapters_;

  // The engine's thread alone touches these.
  std::unique_ptr<PictureFeed> pictures_;  // Null without a tower.
  Scheduler scheduler_;
  std::unique_ptr<Speculator> speculator_;  // May be null.
  std::unordered_map<Sequence*, Job> jobs_;
  std::vector<Sampler> samplers_;                     // By thread.
  std::map<AdapterId, AdapterStore::State> weights_;  // Of the adapters that have their turn.
  bool stalled_ = false;                              // All jobs wait for those, or for pictures.
  std::vector<Slice> slices_;
  backends::Step step_;
  std::vector<Output> outputs_;
  std::vector<std::pair<Listener, Update>> outbox_;
  size_t prompt_tokens_read_ = 0;  // Since load_ was brought up to date.
  size_t next_preemption_report_ = 1;

  std::thread thread_;
};

}  // namespace isoline::engine
