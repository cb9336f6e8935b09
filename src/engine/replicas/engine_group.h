#pragma once

#include "engine/replicas/replica_set.h"

namespace isoline::engine {

// What happens to the requests in flight. Those that are kept go on when the pause ends, and so do
// new ones, which any other pause refuses.
enum class PauseMode : uint8_t { kAbort, kWait, kKeep };

// A model as requests see it, whatever the number of its replicas, and while they sleep or take new
// weights. Any thread may call it.
class EngineGroup {
 public:
  struct Status {
    std::optional<Digest> fingerprint;
    std::string weights;  // Their folder, or their name on the hub.
    std::string device;
    loading::Executor::Verdict verdict;
    size_t ranks = 1;  // Of each replica.
    std::optional<PauseMode> pause;
    std::optional<int> sleep_level;
  };

  // Loads the model, and the adapters that the options name.
  explicit EngineGroup(loading::Options options);
  EngineGroup(const EngineGroup&) = delete;
  EngineGroup& operator=(const EngineGroup&) = delete;
  ~EngineGroup();  // Requests in flight end with an error.

  const loading::ServedModel& model() const { return model_; }
  size_t replicas() const { return model_.options().parallel.data; }
  bool offloads() const { return !shared_.stores.empty(); }
  std::vector<loading::KvEventsOptions> event_sources() const;  // By replica, or none.
  Status status() const;
  // By replica. Whoever has had a request's last update no longer sees that request here.
  std::vector<Load> loads() const;
  size_t in_flight() const;
  // Why requests cannot be served now, if they cannot.
  std::optional<std::string> failure() const;
  // The same, if every replica has lost a rank, and so none ever will be.
  std::optional<std::string> lost_ranks() const;

  // Throws what submitting this many would.
  void check_room(size_t requests) const;
  int64_t draw_seed() { return admission_.draw_seed(); }
  // After a cancellation, work stops within a step and the listener hears nothing more.
  void submit(Request request, Listener listener, const Cancellation& cancellation = {});
  // Takes all of them, or none.
  void submit_all(std::vector<std::pair<Request, Listener>> requests,
                  const Cancellation& cancellation, std::optional<size_t> replica = std::nullopt);

  const AdapterNames& adapters() const { return adapters_; }
  // Throws an InputError and changes nothing if the adapter is bad, or if its name is taken and
  // `replace` is not set.
  void add_adapter(const loading::AdapterSource& source, bool replace);
  bool remove_adapter(const std::string& name);

  // Forgets the cached prefixes, before any request that is submitted after this runs.
  void reset_prefix_cache(bool offloaded_too = false);

  // These return once they are done, or throw an InputError.
  void pause(PauseMode mode);
  void resume();
  // Pauses, and from level 1 frees the weights and the cache.
  void sleep(int level, PauseMode mode);
  void wake_up();
  // Requests in flight end first, unless they have been paused; those go on under the new weights.
  // If this throws, the old weights serve.
  void update_weights(const std::string& folder);

 private:
  std::vector<Load> loads_locked() const;
  void check_room_locked(size_t requests) const;
  void fail_over(std::vector<Job>& jobs);
  void pause_engines(PauseMode mode);
  void await_idle() const;
  void check_can_reload() const;
  void install(std::unique_ptr<ReplicaSet> set);
  void reload();
  void restore();
  void release_held();

  loading::Options options_;
  ReplicaSet::Shared shared_;
  AdapterNames adapters_;

  // One thread at a time changes the adapters, the pause or the set, and it may use the set freely.
  std::mutex control_;
  mutable std::mutex mutex_;
  std::unique_ptr<ReplicaSet> set_;  // Null while the weights are not loaded.
  const loading::ServedModel model_;
  loading::ServedModel weights_;  // The latest.
  Admission admission_;
  Status status_;
  bool is_updating_ = false;
  std::optional<std::string> load_failure_;
  mutable std::vector<Job> held_;  // For the end of a pause or an update.
  uint64_t requests_ = 0;          // So far.
  size_t restarts_ = 0;
};

}  // namespace isoline::engine
