#pragma once

#include <gtest/gtest.h>

#include "backends/cpu/device.h"
#include "backends/cuda/backend.h"
#include "support/feed.h"
#include "verify/drift.h"

// The CUDA backend against the CPU's, against the reference and against itself.
namespace isoline::test {

// With room for one sequence in one step, and for any adapter.
inline backends::BackendOptions gpu_options(const graph::Graph& graph, DType dtype, size_t tokens,
                                            std::optional<DType> cache = {}) {
  backends::BackendOptions options{dtype, {tokens, tokens}, cache};
  options.adapter_rank = 8;
  options.capacity.state_blocks =
      std::max(backends::cuda::footprint(graph, options, /*is_portable=*/true).state_blocks,
               backends::cpu::make_device()->footprint(graph, options).state_blocks);
  options.capacity.blocks = options.capacity.blocks_for(tokens);
  return options;
}

// Of the logits of as many random tokens as there is room for.
inline std::vector<uint32_t> bits_from(backends::Backend& backend, const graph::Graph& graph,
                                       const backends::Capacity& capacity, size_t chunk,
                                       const graph::Adapter* adapter = nullptr) {
  const auto loaded = adapter != nullptr ? backend.load(*adapter) : nullptr;
  const Matrix logits = logits_of(backend, random_tokens(capacity.tokens, graph.vocabulary_size()),
                                  chunk, capacity.state_blocks, loaded.get());
  EXPECT_TRUE(std::isfinite(logits.values().back()));
  return bits_of(logits.values());
}

inline void expect_the_cpus_bits(const graph::Graph& graph, const backends::BackendOptions& options,
                                 size_t chunk, const graph::Adapter* adapter = nullptr) {
  ThreadPool pool(1);
  const auto cpu = backends::cpu::make_device()->make_backend(graph, options, pool, nullptr);
  const auto gpu = backends::cuda::make_backend(graph, options, {.is_portable = true}, pool);
  EXPECT_TRUE(bits_from(*gpu, graph, options.capacity, chunk, adapter) ==
              bits_from(*cpu, graph, options.capacity, SIZE_MAX / 2, adapter))
      << name_of(options.dtype);
}

// Each op is within its bound of the reference, and neither the chunks nor the tiles change a bit.
inline void expect_sound_native_numerics(const graph::Graph& graph,
                                         const backends::BackendOptions& options, size_t chunk,
                                         const graph::Adapter* adapter = nullptr) {
  ThreadPool pool(1);
  const auto tokens = random_tokens(options.capacity.tokens, graph.vocabulary_size());
  const auto usual = backends::cuda::make_backend(graph, options, {}, pool);
  EXPECT_EQ(verify::trace_drift(*usual, options.capacity, tokens, pool, adapter).fault,
            std::nullopt)
      << name_of(options.dtype);
  usual->check_kernel_variants();
  EXPECT_EQ(usual->describe().find("wgmma") != std::string::npos,
            backends::cuda::Gpu::get().has_wgmma());
  const auto narrow =
      backends::cuda::make_backend(graph, options, {.uses_wgmma = false, .variant = 0}, pool);
  EXPECT_TRUE(bits_from(*narrow, graph, options.capacity, chunk, adapter) ==
              bits_from(*usual, graph, options.capacity, tokens.size(), adapter))
      << name_of(options.dtype);
}

}  // namespace isoline::test
