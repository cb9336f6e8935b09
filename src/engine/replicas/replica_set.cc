#include "engine/replicas/replica_set.h"

#include <fmt/format.h>

#include "base/log.h"
#include "base/machine.h"
#include "base/topology.h"

namespace isoline::engine {

ReplicaSet::ReplicaSet(loading::Options options, std::shared_ptr<const loading::LoadedModel> model,
                       std::optional<loading::MemoryPlan> plan, const Shared& shared) {
  const size_t count = options.parallel.data;
  // A GPU's replicas are not bound to nodes, and find their own weights by the GPU.
  const std::vector<Core> cores =
      options.device_traits().uses_host_memory ? cores_in_affinity_mask() : std::vector<Core>();
  const std::vector<Place> places =
      share_out(cores, options.threads.value_or(usable_cores()), count);
  std::map<std::vector<unsigned>, std::shared_ptr<backends::SharedWeights>> weights_by_nodes;
  for (const Place& place : places)
    weights_by_nodes[place.nodes] = std::make_shared<backends::SharedWeights>();
  host_copies_ = weights_by_nodes.size();

  for (size_t index = 0; index < count; ++index) {
    const Place& place = places[index];
    const Binding binding(place);
    loading::Options own = options;
    if (count > 1) own.threads = place.threads;
    const loading::Executor& executor =
        *executors_.emplace_back(std::make_unique<loading::Executor>(
            own, model,
            loading::Replica{index, count, host_copies_, weights_by_nodes[place.nodes], plan}));
    model = executor.model();
    plan = executor.plan();
    options.parallel.tensor = executor.placement().layout.tensor;
    if (count > 1) {
      log::info(
          "replica {}: {}{}", index, executor.device(),
          place.nodes.empty() ? "" : fmt::format(" on NUMA node {}", fmt::join(place.nodes, ", ")));
    }
  }
  if (options.wants_fingerprint || options.enable_sleep_mode || !shared.stores.empty())
    fingerprint_ = executor(0).fingerprint();
  if (!shared.stores.empty() && !plan->capacity.whole_sequences)
    prefix_store_ = std::make_shared<PrefixStore>(shared.stores, executor(0), *fingerprint_);
  balancer_.emplace(count, plan->capacity.blocks);
  for (size_t index = 0; index < count; ++index) {
    const Binding binding(places[index]);
    engines_.push_back(std::make_unique<Engine>(
        executor(index),
        EngineLinks{index, prefix_store_,
                    shared.publishers.empty() ? nullptr : shared.publishers[index].get(),
                    count > 1 ? shared.fail_over : nullptr}));
  }
}

bool ReplicaSet::has_room_for_another() const {
  const backends::Footprint& footprint = executor(0).plan().footprint;
  const size_t own = size() * footprint.workspace;
  if (const auto now = executor(0).placement().device->memory())
    return footprint.weights + own +
               size() * executor(0).plan().capacity.blocks * footprint.per_block <
           now->free;
  return host_copies_ * footprint.weights + own < available_memory();
}

void ReplicaSet::place(std::vector<Job> jobs, std::optional<size_t> wanted) {
  if (size() == 1) return engine(0).add(std::move(jobs));
  Balancer::Backlogs backlogs(size());
  const Range candidates =
      wanted && !engine(*wanted).failure() ? Range{*wanted, 1} : Range{0, size()};
  for (size_t index = candidates.first; index < candidates.end(); ++index) {
    if (!engine(index).failure()) backlogs[index] = Balancer::backlog_of(engine(index).load());
  }
  if (backlogs == Balancer::Backlogs(size())) backlogs[0] = 0;  // A failed step may pass next time.
  std::vector<std::vector<Job>> shares(size());
  for (Job& job : jobs)
    shares[balancer_->choose(job.work->sequence(), backlogs)].push_back(std::move(job));
  for (size_t index = 0; index < size(); ++index) engine(index).add(std::move(shares[index]));
}

std::optional<std::string> ReplicaSet::failure() const {
  std::optional<std::string> cause;
  for (const auto& each : engines_) {
    if (cause = each->failure(); !cause) break;
  }
  return cause;
}

}  // namespace isoline::engine
