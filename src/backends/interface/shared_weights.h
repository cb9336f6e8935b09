#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

namespace isoline::backends {

// The packed weights of replicas that share memory. Replicas load one after another, though the
// ranks of each load side by side.
class SharedWeights {
 public:
  // What `make` returned for an earlier replica, under this key; or else for this one.
  template <typename Make, typename Pointer = std::invoke_result_t<Make>>
  Pointer get(const std::string& key, const Make& make) {
    std::unique_lock lock(mutex_);
    std::weak_ptr<void>& slot = slots_[key];
    lock.unlock();
    auto weights = std::static_pointer_cast<typename Pointer::element_type>(slot.lock());
    if (!weights) slot = weights = make();
    return weights;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<void>> slots_;
};

}  // namespace isoline::backends
