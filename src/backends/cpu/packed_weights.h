#pragma once

#include <map>
#include <set>
#include <string>

#include "backends/cpu/packed_matrix.h"
#include "backends/cpu/precision.h"
#include "base/memory.h"
#include "base/thread_pool.h"
#include "graph/graph.h"

namespace isoline::backends::cpu {

// Where a checkpoint stores channels as columns, fewer at once would make its reads too short.
inline constexpr size_t kChannelsAtOnce = 4 * kPanelWidth;

// How the kernels want a matrix, and some of its panels in that layout. A plain one is stored as
// `dtype`. `out` is zeroed.
checkpoint::PanelLayout layout_of(const graph::Weight& weight, DType dtype);
void pack_rows(const graph::Weight& weight, DType dtype, Range rows, std::byte* out);

// Every matrix of a graph, packed into panels in one allocation, unless a compiled model has them
// as they are wanted. A tied embedding is held once.
class PackedWeights {
 public:
  static size_t bytes_for(const graph::Graph& graph, const Precision& precision);

  // Streams from the checkpoint a few panels at a time, so there is never a second copy.
  PackedWeights(const graph::Graph& graph, const Precision& precision, ThreadPool& pool);

  const PackedMatrix& operator[](const graph::Weight& weight) const {
    return *matrices_.at(weight.name());
  }

  // What a step has computed counts only if this passes after it.
  void check_unchanged() const {
    for (const auto& file : files_) file->check_unchanged();
  }

 private:
  std::set<std::shared_ptr<const MappedFile>> files_;
  PageBuffer memory_;
  std::map<std::string, std::unique_ptr<PackedMatrix>> matrices_;
};

}  // namespace isoline::backends::cpu
