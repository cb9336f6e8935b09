#pragma once

#include <memory>

#include "backends/cpu/kernels/kernels.h"
#include "backends/interface/backend.h"
#include "backends/interface/shared_weights.h"
#include "base/thread_pool.h"
#include "collective/link.h"

// The fast path: packed weights, fused groups and a paged cache. A sequence's logits depend on its
// tokens and on the number formats, and on nothing else here.
namespace isoline::backends::cpu {

struct Options {
  DType dtype;  // Of the cache, and of what enters a matmul; see Precision.
  Capacity capacity;
  const Kernels& kernels;
  std::optional<DType> cache;  // FP8 or int8, in place of `dtype`.
  // 8, 16 or 24, for the inputs of integer weights. By default 8, or 24 in float32.
  std::optional<size_t> activation_bits;
  collective::Link* link = nullptr;  // To the other ranks, if the graph is a shard.
  SharedWeights* shared_weights = nullptr;
  std::string role;  // Its key among those.
};

// Does not depend on options.capacity.blocks.
Footprint footprint(const graph::Graph& graph, const Options& options);

// Loads the weights. `pool` and the kernels must outlive the backend.
std::unique_ptr<Backend> make_backend(const graph::Graph& graph, const Options& options,
                                      ThreadPool& pool);

}  // namespace isoline::backends::cpu
