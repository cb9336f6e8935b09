#pragma once

#include "backends/cuda/gpu.h"

// isoline's own kernels on an NVIDIA GPU. A sequence's logits depend on its tokens, the number
// formats and the class of the tensor cores, and on nothing else here.
namespace isoline::backends::cuda {

// Between ranks. NCCL is only a wish, since all of them must have it.
enum class Transport : uint8_t { kPeerCopies, kNccl, kHosts };

struct Settings {
  bool is_portable = false;  // The CPU's bits, in place of the tensor cores' for floats.
  bool uses_graphs = true;
  bool uses_side_stream = true;
  bool uses_wgmma = true;           // If the GPU has it.
  std::optional<uint32_t> variant;  // Of every matmul's tiles, for tests and tuning.
  std::string arithmetic;           // See Rounding.
  Transport transport = Transport::kPeerCopies;
  std::function<void(const std::string&)> on_fault;
  std::function<bool()> has_failed;
  std::shared_ptr<SharedWeights> shared_weights;
};

Footprint footprint(const graph::Graph& graph, const BackendOptions& options, bool is_portable);

// Loads the weights. `link` leads to the other ranks, if the graph is a shard.
std::unique_ptr<Backend> make_backend(const graph::Graph& graph, const BackendOptions& options,
                                      const Settings& settings, ThreadPool& pool,
                                      Gpu& gpu = Gpu::get(), collective::Link* link = nullptr);

}  // namespace isoline::backends::cuda
