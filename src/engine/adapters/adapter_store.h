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

// The adapters that have names. All replicas share them, and any thread may call it.
class AdapterNames {
 public:
  AdapterPtr find(const std::string& name) const;  // Null if there is none.
  std::vector<AdapterPtr> list() const;
  void put(const AdapterPtr& adapter);
  bool remove(const std::string& name);
  AdapterId next_id() { return ++last_id_; }

 private:
  mutable std::mutex mutex_;
  std::map<std::string, AdapterPtr> named_;
  std::atomic<AdapterId> last_id_ = kBaseModel;
};

// The few adapters whose weights one replica has in memory. The rest are read again when they are
// wanted, on a thread of its own. Any thread may call it.
class AdapterStore {
 public:
  using Weights = std::optional<loading::AdapterWeights>;

  // `on_change` is called when weights that were wanted have come, or have failed to.
  AdapterStore(loading::Executor& executor, std::function<void()> on_change);
  AdapterStore(const AdapterStore&) = delete;
  AdapterStore& operator=(const AdapterStore&) = delete;
  ~AdapterStore() { stop(); }
  void stop();

  // These read and check adapters on the calling thread, and throw an InputError at a bad one.
  // Names those that the options have.
  void add_given(AdapterNames& names);
  AdapterPtr add(const loading::AdapterSource& source, AdapterId id);
  // For one that another replica has added, whose files may not stay as they are.
  void preload(const AdapterPtr& adapter);
  // Frees the weights of adapters that have lost their names and their requests.
  void drop_unused();

  struct State {
    Weights weights;  // None until they are in memory.
    std::optional<std::string> failure;
  };
  // Keeps these in memory, at the cost of the least recently wanted others.
  std::map<AdapterId, State> want(const std::vector<AdapterPtr>& adapters);

 private:
  struct Resident {
    AdapterId id;
    std::weak_ptr<const Adapter> adapter;
    State state;
  };

  AdapterPtr accept(const loading::AdapterSource& source, AdapterId id, bool loads);
  State read_again(const Adapter& adapter);
  void keep(const AdapterPtr& adapter, Weights weights);
  void evict();
  void load_wanted();

  loading::Executor& executor_;
  std::function<void()> on_change_;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::list<Resident> residents_;  // The most recently wanted first.
  size_t wanted_ = 0;              // How many of those are wanted now.
  bool stopping_ = false;
  std::thread loader_;
};

}  // namespace isoline::engine
