#pragma once

#include <string>
#include <vector>

#include "measure/statistics.h"
#include "measure/workload.h"

namespace isoline::measure {

struct OpTime {
  std::string name;  // With * for the layer's number: all layers count together.
  std::string ops;
  double seconds;  // In one run of the workload.
};

struct Throughput {
  Workload workload;
  Samples tokens_per_second;
  Samples limit;         // In tokens per second, measured before each run.
  Samples adapter_cost;  // The extra time with adapters, as a share of that of the run before.
  std::optional<double> distinct_experts;  // Read by one step in one layer, on average.
  double flops_per_token = 0;
  double bytes_per_token = 0;
  bool memory_bound = false;
  std::vector<OpTime> profile;
};

// Times a backend on random tokens, with no scheduler or sampler in the way.
struct ThroughputMeter {
  const graph::Graph& graph;
  backends::Backend& backend;
  const backends::Capacity& capacity;
  std::function<backends::Limits()> measure_limits;
  // If there are any, each run is followed by one with these. The profile is then of such a run.
  std::vector<const backends::LoadedAdapter*> adapters;

  // After one run to warm up. A profile takes one run more.
  Throughput measure(const Workload& workload, size_t repeats, bool with_profile) const;
};

}  // namespace isoline::measure
