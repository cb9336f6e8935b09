#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <thread>
#include <vector>

namespace isoline {

// A physical core. CPUs and NUMA nodes have the operating system's numbers.
struct Core {
  std::vector<unsigned> cpus;
  unsigned node;

  bool operator==(const Core&) const = default;
};

// Both are ordered by node.
std::vector<Core> cores_of_machine();  // Or of the container.
std::vector<Core> cores_in_affinity_mask();

size_t count_nodes(std::span<const Core> cores);

// A system that forbids it costs only speed.
void pin(std::thread& thread, const Core& core);

// Where a rank's threads run and its memory lies. Without nodes, that is anywhere.
struct Place {
  size_t threads = 1;
  std::vector<unsigned> nodes;
  std::vector<unsigned> cpus;
};

// Gives each rank whole nodes, or a share of one, and threads in proportion; at least one.
std::vector<Place> share_out(std::span<const Core> cores, size_t threads, size_t ranks);

// While it lives, the calling thread runs in the place and takes new memory from it. Threads that
// it starts meanwhile do so for good. A system that forbids binding costs only speed.
class Binding {
 public:
  explicit Binding(const Place& place);
  Binding(const Binding&) = delete;
  Binding& operator=(const Binding&) = delete;
  ~Binding();

 private:
  struct Before;
  std::unique_ptr<Before> before_;
};

}  // namespace isoline
