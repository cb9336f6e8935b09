#include "loading/executor/ranks.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <set>

#include "backends/sharded/backend.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/version.h"
#include "collective/message.h"
#include "loading/model/identity.h"

namespace isoline::loading {
namespace {

using collective::Reader;
using collective::Writer;

// Every process's message, this one's included. Some may still be downloading the model.
std::vector<Reader> share(collective::Link& link, Range all, const Writer& own) {
  const auto messages = exchange(link, own.bytes(), all, all, collective::Wait::kUnbounded);
  return {messages.begin(), messages.end()};
}

std::string first_line_of(const char* path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

std::string describe(const Place& place) {
  return fmt::format(
      "{} threads{}", place.threads,
      place.nodes.empty() ? "" : fmt::format(" on NUMA node {}", fmt::join(place.nodes, ", ")));
}

void warn_of_idle_cores(const std::set<unsigned>& cpus_in_use) {
  const std::vector<Core> cores = cores_of_machine();
  const auto idle = std::ranges::count_if(cores, [&](const Core& core) {
    return std::ranges::none_of(core.cpus, [&](unsigned cpu) { return cpus_in_use.contains(cpu); });
  });
  if (idle == 0) return;
  log::warning(
      "the launcher's binding leaves {} of the {} cores of {} unused; pass --bind-to none to "
      "mpirun, or --cpu-bind=none to srun",
      idle, cores.size(), first_line_of("/proc/sys/kernel/hostname"));
}

}  // namespace

Ranks::Ranks(const Options& options, const Replica& replica) {
  const std::optional<collective::Launch> launch =
      options.parallel.ignores_launcher ? std::nullopt : collective::find_launch();
  const size_t asked = options.parallel.tensor.value_or(1) * options.parallel.pipeline;
  if (const size_t ranks = launch ? launch->ranks : asked; ranks > collective::kMaxRanks) {
    fail("{} ranks are asked for, and the limit is {}", ranks, collective::kMaxRanks);
  }
  if (launch) {
    join(*launch, options);
  } else {
    start_alone(options);
  }
  open_device(options, replica);
}

void Ranks::join(const collective::Launch& launch, const Options& options) {
  if (const backends::DeviceTraits traits = options.device_traits(); !traits.is_sharded) {
    fail("--device {} runs in one process", traits.name);
  }
  placement_ =
      ShardPlacement::whole(options, std::max<size_t>(launch.ranks / options.parallel.pipeline, 1));
  if (placement_.layout.ranks() != launch.ranks) {
    fail(
        "the launcher has started {} processes, but --tensor-parallel-size {} and "
        "--pipeline-parallel-size {} make {} ranks",
        launch.ranks, placement_.layout.tensor, placement_.layout.pipeline,
        placement_.layout.ranks());
  }
  placement_.ranks = {launch.rank, 1};
  group_ = collective::join_world(launch, options.parallel.timeout);
  link_ = std::move(group_->connect()[0]);
  share_machine(options);
}

void Ranks::start_alone(const Options& options) {
  const ParallelOptions& parallel = options.parallel;
  if (parallel.is_extra_node) {
    fail("one launcher starts the ranks of all machines, so run this on the first alone: {}",
         launch_line(options));
  }
  if (parallel.nodes > 1) {
    log::warning("--nnodes is {}, but only this machine is used; to use them all, run: {}",
                 parallel.nodes, launch_line(options));
  }
  const backends::DeviceTraits traits = options.device_traits();
  if (!traits.is_sharded && parallel.tensor.value_or(1) * parallel.pipeline > 1) {
    log::info("the parallel degree has no effect: the {} runs as one rank", traits.name);
  }

  const std::vector<Core> cores = cores_in_affinity_mask();
  threads_ = options.threads ? *options.threads : usable_cores();
  const size_t nodes = traits.uses_host_memory ? count_nodes(cores) : 1;
  placement_ = ShardPlacement::whole(options, std::clamp<size_t>(nodes, 1, threads_));
  group_ = collective::make_local_group(placement_.layout.ranks());
  // The stages take turns, so each has all the cores.
  const std::vector<Place> stage = share_out(cores, threads_, placement_.layout.tensor);
  for (size_t rank = 0; rank < placement_.layout.ranks(); ++rank) {
    places_.push_back(stage[rank % stage.size()]);
    if (!places_.back().nodes.empty()) log::info("rank {}: {}", rank, describe(places_.back()));
  }
}

// Processes under one kernel share its memory, and those with one affinity mask its cores, whatever
// their containers call the host.
void Ranks::share_machine(const Options& options) {
  const std::string kernel = first_line_of("/proc/sys/kernel/random/boot_id");
  const std::vector<Core> cores = cores_in_affinity_mask();
  std::vector<unsigned> mask;
  for (const Core& core : cores) mask.insert(mask.end(), core.cpus.begin(), core.cpus.end());
  std::vector<Reader> cards =
      share(*link_, group_->all(), Writer().put_all(version()).put_all(kernel).put_all(mask));

  std::vector<size_t> neighbours;
  std::vector<size_t> sharers;
  std::set<unsigned> in_use;
  for (size_t rank = 0; rank < cards.size(); ++rank) {
    if (const std::string release = cards[rank].get_text(); release != version()) {
      fail("rank {} runs release {}, and rank {} runs {}", rank, release, link_->rank(), version());
    }
    if (cards[rank].get_text() != kernel) continue;
    const std::span<const unsigned> cpus = cards[rank].get_all<unsigned>();
    in_use.insert(cpus.begin(), cpus.end());
    neighbours.push_back(rank);
    if (std::ranges::equal(cpus, mask)) sharers.push_back(rank);
  }
  if (neighbours[0] == link_->rank()) warn_of_idle_cores(in_use);
  placement_.neighbours = neighbours.size();
  process_ = std::ranges::find(neighbours, link_->rank()) - neighbours.begin();
  const size_t index = std::ranges::find(sharers, link_->rank()) - sharers.begin();
  places_ = {share_out(cores, usable_cores(), sharers.size())[index]};
  threads_ = places_[0].threads = options.threads.value_or(places_[0].threads);
}

void Ranks::check_alike(const ModelSource& source, const Options& options) {
  if (!link_) return;
  const std::vector<Trait> traits = traits_of(source, options, device());
  Writer own;
  for (const Trait& trait : traits) own.put_all(trait.value);
  std::vector<Reader> all = share(*link_, group_->all(), own);
  for (const Trait& trait : traits) {
    const std::string leaders = all[0].get_text();
    for (size_t rank = 1; rank < all.size(); ++rank) {
      const std::string value = all[rank].get_text();
      if (value == leaders) continue;
      fail("the ranks differ in {}: rank 0 has {}, and rank {} has {}", trait.name, leaders, rank,
           value);
    }
  }
}

MemoryPlan Ranks::agree_on(MemoryPlan plan) {
  if (!link_) return plan;
  const std::string summary = fmt::format(
      "process {} on {}, {}, {} of weights", ::getpid(), first_line_of("/proc/sys/kernel/hostname"),
      describe(places_[0]), format_bytes(plan.footprint.weights));
  std::vector<Reader> all = share(*link_, group_->all(),
                                  Writer()
                                      .put(plan.capacity.blocks)
                                      .put(plan.max_model_len)
                                      .put(plan.encoder.tokens)
                                      .put(plan.encoder.outputs)
                                      .put(plan.encoder.blocks)
                                      .put_all(summary));
  for (size_t rank = 0; rank < all.size(); ++rank) {
    for (size_t* size : {&plan.capacity.blocks, &plan.max_model_len, &plan.encoder.tokens,
                         &plan.encoder.outputs, &plan.encoder.blocks}) {
      *size = std::min(*size, all[rank].get<size_t>());
    }
    log::info("rank {}: {}", rank, all[rank].get_text());
  }
  return plan;
}

void Ranks::open_device(const Options& options, const Replica& replica) {
  backends::DeviceUse use{.all_ranks = placement_.layout.ranks(),
                          .own_ranks = placement_.ranks.count,
                          .process = process_,
                          .processes = placement_.neighbours,
                          .memory_share = options.memory_utilization,
                          .on_fault = std::bind_front(&collective::Group::abort, group_.get()),
                          .has_failed = [&group = *group_] { return group.failure().has_value(); },
                          .replica = replica.index,
                          .replicas = replica.count,
                          .shared_weights = replica.shared_weights};
  // A cache of a given size is not bound by a smaller share.
  if (options.kv_cache_memory_bytes && use.memory_share < 0.9) use.memory_share.reset();
  device().open(use);
  placement_.devices = device().memory();
  placement_.neighbours *= replica.host_copies;
  placement_.replicas = placement_.devices ? placement_.devices->replicas
                                           : ceil_div(replica.count, replica.host_copies);
}

backends::sharded::Team Ranks::team(const graph::Layout& layout,
                                    backends::BackendOptions options) const {
  options.ranks = layout.ranks();
  const auto make = [this, options](const graph::Graph& shard, ThreadPool& pool,
                                    collective::Link& link) {
    return device().make_backend(shard, options, pool, &link);
  };
  return {*group_, layout, places_, make, link_ != nullptr};
}

std::unique_ptr<backends::Backend> Ranks::load(const graph::Graph& graph,
                                               const graph::Layout& layout,
                                               const backends::BackendOptions& options,
                                               ThreadPool& pool) const {
  if (layout.ranks() > 1) return backends::sharded::make_backend(graph, team(layout, options));
  return device().make_backend(graph, options, pool, nullptr);
}

}  // namespace isoline::loading
