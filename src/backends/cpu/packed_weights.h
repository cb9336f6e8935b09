#pragma once

#include <map>
#include <string>

#include "backends/cpu/packed_matrix.h"
#include "backends/cpu/precision.h"
#include "base/memory.h"
#include "base/thread_pool.h"
#include "graph/graph.h"

namespace isoline::backends::cpu {

// Every matrix of a graph, packed into panels in one allocation. A tied embedding is held once.
class PackedWeights {
 public:
  static size_t bytes_for(const graph::Graph& graph, const Precision& precision);

  // Streams from the checkpoint a few panels at a time, so there is never a second copy.
  PackedWeights(const graph::Graph& graph, const Precision& precision, ThreadPool& pool);

  const PackedMatrix& operator[](const graph::Weight& weight) const {
    return *matrices_.at(weight.name());
  }

 private:
  PageBuffer memory_;
  std::map<std::string, std::unique_ptr<PackedMatrix>> matrices_;
};

}  // namespace isoline::backends::cpu
