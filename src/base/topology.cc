#include "base/topology.h"

#include <hwloc.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/range.h"

namespace isoline {
namespace {

// Null if it cannot be read. It lasts as long as the process.
hwloc_topology_t machine() {
  static hwloc_topology* const kTopology = [] {
    hwloc_topology_t topology = nullptr;
    if (hwloc_topology_init(&topology) != 0 || hwloc_topology_load(topology) == 0) return topology;
    hwloc_topology_destroy(topology);
    return hwloc_topology_t{};
  }();
  return kTopology;
}

using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Bitmap bitmap_of(std::span<const unsigned> members) {
  Bitmap bitmap(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  if (!bitmap) throw std::bad_alloc();
  for (const unsigned member : members) hwloc_bitmap_set(bitmap.get(), member);
  return bitmap;
}

// Several kinds of memory can be local to a core. The first is the ordinary one.
unsigned node_of(hwloc_const_cpuset_t cpus) {
  for (hwloc_obj_t node = nullptr;
       (node = hwloc_get_next_obj_by_type(machine(), HWLOC_OBJ_NUMANODE, node)) != nullptr;) {
    if (hwloc_bitmap_intersects(node->cpuset, cpus) != 0) return node->os_index;
  }
  return 0;
}

std::vector<Core> cores_within(hwloc_const_cpuset_t mask) {
  std::vector<Core> cores;
  const int depth = hwloc_get_type_or_below_depth(machine(), HWLOC_OBJ_CORE);
  for (hwloc_obj_t found = nullptr;
       (found = hwloc_get_next_obj_by_depth(machine(), depth, found)) != nullptr;) {
    Core core{.node = node_of(found->cpuset)};
    for (int cpu = -1; (cpu = hwloc_bitmap_next(found->cpuset, cpu)) != -1;) {
      if (hwloc_bitmap_isset(mask, cpu) != 0) core.cpus.push_back(cpu);
    }
    if (!core.cpus.empty()) cores.push_back(std::move(core));
  }
  std::ranges::stable_sort(cores, {}, &Core::node);
  return cores;
}

std::vector<std::span<const Core>> by_node(std::span<const Core> cores) {
  std::vector<std::span<const Core>> nodes;
  for (; !cores.empty(); cores = cores.subspan(nodes.back().size())) {
    nodes.push_back(cores.first(std::ranges::count(cores, cores[0].node, &Core::node)));
  }
  return nodes;
}

}  // namespace

std::vector<Core> cores_of_machine() {
  if (machine() == nullptr) return {};
  return cores_within(hwloc_topology_get_topology_cpuset(machine()));
}

std::vector<Core> cores_in_affinity_mask() {
  const Bitmap mask = bitmap_of({});
  const bool known =
      machine() != nullptr && hwloc_get_cpubind(machine(), mask.get(), HWLOC_CPUBIND_THREAD) == 0;
  return known ? cores_within(mask.get()) : cores_of_machine();
}

size_t count_nodes(std::span<const Core> cores) { return by_node(cores).size(); }

void pin(std::thread& thread, const Core& core) {
  hwloc_set_thread_cpubind(machine(), thread.native_handle(), bitmap_of(core.cpus).get(), 0);
}

std::vector<Place> share_out(std::span<const Core> cores, size_t threads, size_t ranks) {
  const std::vector<std::span<const Core>> nodes = by_node(cores);
  std::vector<Place> places(ranks);
  if (nodes.size() <= 1 || ranks == 1) {
    for (size_t rank = 0; rank < ranks; ++rank) {
      places[rank].threads = std::max<size_t>(Range{0, threads}.part(rank, ranks).count, 1);
    }
    return places;
  }

  std::vector<Range> own;
  std::map<size_t, double> sharers;
  for (size_t rank = 0; rank < ranks; ++rank) {
    own.push_back(Range{0, nodes.size()}.part(rank, ranks));
    ++sharers[own.back().first];
  }
  const double threads_per_core = static_cast<double>(threads) / static_cast<double>(cores.size());
  double given = 0;
  for (size_t rank = 0; rank < ranks; ++rank) {
    Place& place = places[rank];
    const long before = std::lround(given);
    for (const std::span<const Core> node :
         std::span(nodes).subspan(own[rank].first, std::max<size_t>(own[rank].count, 1))) {
      place.nodes.push_back(node[0].node);
      for (const Core& core : node) std::ranges::copy(core.cpus, std::back_inserter(place.cpus));
      given += threads_per_core * static_cast<double>(node.size()) / sharers[own[rank].first];
    }
    place.threads = std::max(std::lround(given) - before, 1L);
  }
  return places;
}

struct Binding::Before {
  static constexpr int kMemory = HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET;

  Bitmap cpus = bitmap_of({});
  Bitmap nodes = bitmap_of({});
  hwloc_membind_policy_t policy = HWLOC_MEMBIND_DEFAULT;
};

Binding::Binding(const Place& place) {
  if (place.nodes.empty()) return;
  before_ = std::make_unique<Before>();
  hwloc_get_cpubind(machine(), before_->cpus.get(), HWLOC_CPUBIND_THREAD);
  hwloc_get_membind(machine(), before_->nodes.get(), &before_->policy, Before::kMemory);
  hwloc_set_cpubind(machine(), bitmap_of(place.cpus).get(), HWLOC_CPUBIND_THREAD);
  // It is not strict, so a node that is full borrows from another.
  hwloc_set_membind(machine(), bitmap_of(place.nodes).get(),
                    place.nodes.size() > 1 ? HWLOC_MEMBIND_INTERLEAVE : HWLOC_MEMBIND_BIND,
                    Before::kMemory);
}

Binding::~Binding() {
  if (!before_) return;
  hwloc_set_cpubind(machine(), before_->cpus.get(), HWLOC_CPUBIND_THREAD);
  hwloc_set_membind(machine(), before_->nodes.get(), before_->policy, Before::kMemory);
}

}  // namespace isoline
