#include "engine/loading/ranks.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <set>

#include "backends/pjrt/device/vendors.h"
#include "backends/reference/backend.h"
#include "backends/sharded/backend.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/version.h"
#include "collective/message.h"
#include "engine/loading/identity.h"

namespace isoline::engine {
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

Ranks::Ranks(const Options& options) : device_(options.device) {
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
  if (device_ == Device::kPjrt) open_accelerator(options);
}

void Ranks::join(const collective::Launch& launch, const Options& options) {
  if (device_ == Device::kReference) fail("--device reference runs in one process");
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
  if (device_ == Device::kReference && parallel.tensor.value_or(1) * parallel.pipeline > 1) {
    log::info("the parallel degree has no effect: the reference runs as one rank");
  }

  const std::vector<Core> cores = cores_in_affinity_mask();
  threads_ = options.threads ? *options.threads : usable_cores();
  const size_t nodes = device_ == Device::kCpu ? count_nodes(cores) : 1;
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
  first_device_ = std::ranges::find(neighbours, link_->rank()) - neighbours.begin();
  const size_t index = std::ranges::find(sharers, link_->rank()) - sharers.begin();
  places_ = {share_out(cores, usable_cores(), sharers.size())[index]};
  threads_ = places_[0].threads = options.threads.value_or(places_[0].threads);
}

void Ranks::check_alike(const ModelSource& source, const Options& options) {
  if (!link_) return;
  const std::vector<Trait> traits = traits_of(source, options);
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
  std::vector<Reader> all = share(*link_, group_->all(), Writer().put(plan).put_all(summary));
  for (size_t rank = 0; rank < all.size(); ++rank) {
    const auto theirs = all[rank].get<MemoryPlan>();
    plan.capacity.blocks = std::min(plan.capacity.blocks, theirs.capacity.blocks);
    plan.max_model_len = std::min(plan.max_model_len, theirs.max_model_len);
    if (theirs.tower.tokens < plan.tower.tokens) plan.tower = theirs.tower;
    log::info("rank {}: {}", rank, all[rank].get_text());
  }
  return plan;
}

void Ranks::open_accelerator(const Options& all) {
  constexpr double kUsualShare = 0.9;  // Left to itself, XLA would take three quarters.
  const AcceleratorOptions& options = all.accelerator;
  const size_t wanted = placement_.ranks.count;
  backends::pjrt::ClientOptions client_options{wanted};
  if (options.vendor == "neuron")
    backends::pjrt::reserve_neuron_cores(first_device_, placement_.neighbours, wanted);
  if (options.vendor == "cuda") {
    const double asked = all.memory_utilization.value_or(kUsualShare);
    client_options.memory_fraction =
        static_cast<float>(all.kv_cache_memory_bytes ? std::max(asked, kUsualShare) : asked);
  }
  accelerator_ = std::make_unique<backends::pjrt::Accelerator>(options.plugin.value(),
                                                               client_options, options.cache);
  const backends::pjrt::Client& client = accelerator_->client();
  if (client.devices() < wanted) {
    fail("{} ranks need a device each, and {} has {}", wanted, *options.plugin, client.devices());
  }
  first_device_ %= client.devices();
  for (size_t device = first_device_; device < first_device_ + wanted; ++device) {
    const std::optional<backends::pjrt::DeviceMemory> memory = client.memory(device);
    if (!memory || (placement_.devices && placement_.devices->free < wanted * memory->free))
      continue;
    placement_.devices = {wanted * memory->total, wanted * memory->free};
  }
}

backends::sharded::Team Ranks::team(const graph::Layout& layout, const BackendSpec& spec) const {
  const auto make = [this, spec](const graph::Graph& shard, ThreadPool& pool,
                                 collective::Link& link) {
    if (accelerator_) {
      const size_t device = link_ ? first_device_ : link.rank();
      return backends::pjrt::make_backend(shard, spec.pjrt(),
                                          {*accelerator_, device, &link, !link_});
    }
    backends::cpu::Options own = spec.cpu;
    own.link = &link;
    return backends::cpu::make_backend(shard, own, pool);
  };
  return {*group_, layout, places_, make, link_ != nullptr};
}

std::unique_ptr<backends::Backend> Ranks::load(const graph::Graph& graph,
                                               const graph::Layout& layout, const BackendSpec& spec,
                                               ThreadPool& pool) const {
  if (device_ == Device::kReference) return backends::reference::make_backend(graph, pool);
  if (layout.ranks() > 1) return backends::sharded::make_backend(graph, team(layout, spec));
  if (!accelerator_) return backends::cpu::make_backend(graph, spec.cpu, pool);
  return backends::pjrt::make_backend(graph, spec.pjrt(), {*accelerator_, first_device_});
}

}  // namespace isoline::engine
