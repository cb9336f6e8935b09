#pragma once

#include "engine/engine.h"
#include "engine/events/event_publisher.h"
#include "engine/replicas/balancer.h"

namespace isoline::engine {

// The --data-parallel-size executors that have one version of the weights, each with its engine.
class ReplicaSet {
 public:
  // What outlasts any one set.
  struct Shared {
    BlockStores stores;
    std::vector<std::unique_ptr<EventPublisher>> publishers;  // By replica, or none.
    std::function<void(std::vector<Job>&)> fail_over;
  };

  // Opens the options' model, and plans the memory.
  ReplicaSet(const loading::Options& options, const Shared& shared)
      : ReplicaSet(options, nullptr, std::nullopt, shared) {}
  ReplicaSet(const loading::ServedModel& model, const Shared& shared)
      : ReplicaSet(model.options(), model.loaded(), model.plan(), shared) {}

  size_t size() const { return engines_.size(); }
  loading::Executor& executor(size_t replica) const { return *executors_[replica]; }
  Engine& engine(size_t replica) const { return *engines_[replica]; }
  const std::optional<Digest>& fingerprint() const { return fingerprint_; }  // If any is needed.
  const std::shared_ptr<const PrefixStore>& prefix_store() const { return prefix_store_; }
  // Whether the memory has room for another such set, as long as its cache stays empty.
  bool has_room_for_another() const;

  // Shares jobs out among the replicas that work, or gives all to `wanted` if that one does. One
  // thread at a time may call it.
  void place(std::vector<Job> jobs, std::optional<size_t> wanted = std::nullopt);
  // Why no replica works, if none does.
  std::optional<std::string> failure() const;

 private:
  ReplicaSet(loading::Options options, std::shared_ptr<const loading::LoadedModel> model,
             std::optional<loading::MemoryPlan> plan, const Shared& shared);

  size_t host_copies_ = 1;
  std::vector<std::unique_ptr<loading::Executor>> executors_;
  std::optional<Digest> fingerprint_;
  std::shared_ptr<const PrefixStore> prefix_store_;
  std::optional<Balancer> balancer_;
  std::vector<std::unique_ptr<Engine>> engines_;
};

}  // namespace isoline::engine
