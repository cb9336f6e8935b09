#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "engine/scheduling/sequence.h"
#include "loading/executor/adapter_loading.h"

namespace isoline::engine {

inline constexpr size_t kMaxAdapters = 10'000;  // Beyond these, none is added at run time.

// An adapter that has been accepted. Requests hold it, so it outlives its name.
struct Adapter {
  loading::AdapterSource source;
  AdapterId id;
  checkpoint::AdapterFiles files;
  Digest digest;
  mutable std::atomic<bool> checked = false;
};
using AdapterPtr = std::shared_ptr<const Adapter>;

// The adapters that have names, and the few of them whose weights are in memory. The rest are read
// again when they are wanted, on a thread of its own. Any thread may call it.
class AdapterStore {
 public:
  using Weights = std::optional<loading::AdapterWeights>;

  // `on_change` is called when weights that were wanted have come, or have failed to.
  AdapterStore(loading::Executor& executor, std::function<void()> on_change);
  AdapterStore(const AdapterStore&) = delete;
  AdapterStore& operator=(const AdapterStore&) = delete;
  ~AdapterStore() { stop(); }
  void stop();

  // Reads and checks an adapter, on the calling thread, and then names it. Throws an InputError and
  // changes nothing if it is bad, or if its name is taken and `replace` is not set.
  void add(const loading::AdapterSource& source, bool replace);
  bool remove(const std::string& name);
  AdapterPtr find(const std::string& name) const;  // Null if there is none.
  std::vector<AdapterPtr> list() const;

  struct State {
    Weights weights;  // None until they are in memory.
    std::optional<std::string> failure;
  };
  // Keeps these in memory, at the cost of the least recently wanted others.
  std::map<AdapterId, State> want(const std::vector<AdapterPtr>& adapters);

 private:
  struct Resident {
    AdapterPtr adapter;
    State state;
  };

  AdapterPtr accept(const loading::AdapterSource& source, bool loads, Weights& weights);
  void evict();
  void load_wanted();

  loading::Executor& executor_;
  std::function<void()> on_change_;
  std::mutex adding_;  // One adapter is added at a time.
  AdapterId next_id_ = kBaseModel + 1;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::map<std::string, AdapterPtr> named_;
  std::list<Resident> residents_;  // The most recently wanted first.
  size_t wanted_ = 0;              // How many of those are wanted now.
  bool stopping_ = false;
  std::thread loader_;
};

}  // namespace isoline::engine
