#pragma once

#include "backends/sharded/team.h"
#include "collective/world.h"
#include "loading/executor/memory_plan.h"

namespace isoline::loading {

// An executor's place among those of one process.
struct Replica {
  size_t index = 0;
  size_t count = 1;
  size_t host_copies = 1;  // Of the weights, if they are in the host's memory.
  std::shared_ptr<backends::SharedWeights> shared_weights;
  std::optional<MemoryPlan> plan;  // Later executors take the first one's.
};

// The ranks that a model runs on: threads of this process, or the processes of a launcher.
class Ranks {
 public:
  // Under a launcher, it waits for the other processes.
  explicit Ranks(const Options& options, const Replica& replica = {});

  const ShardPlacement& placement() const { return placement_; }
  size_t threads() const { return threads_; }  // Of this process.
  collective::Group& group() const { return *group_; }
  backends::Device& device() const { return *placement_.device; }

  // All processes call these two, in this order, before any loads its weights.
  // Fails unless they hold the same checkpoint and settings.
  void check_alike(const ModelSource& source, const Options& options);
  // Lowers the plan to what the one with the least memory can hold.
  MemoryPlan agree_on(MemoryPlan plan);

  backends::sharded::Team team(const graph::Layout& layout, backends::BackendOptions options) const;
  // In the leader's process. A lone rank runs on `pool`.
  std::unique_ptr<backends::Backend> load(const graph::Graph& graph, const graph::Layout& layout,
                                          const backends::BackendOptions& options,
                                          ThreadPool& pool) const;

 private:
  void join(const collective::Launch& launch, const Options& options);
  void start_alone(const Options& options);
  void share_machine(const Options& options);
  void open_device(const Options& options, const Replica& replica);

  size_t process_ = 0;  // Among those that a launcher has put on this machine.
  std::unique_ptr<collective::Group> group_;
  std::unique_ptr<collective::Link> link_;  // Between processes; null if there is one.
  ShardPlacement placement_;
  size_t threads_ = 1;
  std::vector<Place> places_;  // Of this process's ranks.
};

}  // namespace isoline::loading
