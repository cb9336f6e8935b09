#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "backends/reference/backend.h"
#include "support/cpu_capacity.h"
#include "support/feed.h"
#include "verify/drift.h"

// The CPU backend against the reference.
namespace isoline::test {

// The largest difference, as a share of the spread of `expected`. NaN if any difference is.
inline double relative_error(const Matrix& actual, const Matrix& expected) {
  double worst = 0;
  for (size_t i = 0; i < expected.values().size(); ++i) {
    const double difference = std::abs(actual.values()[i] - expected.values()[i]);
    if (std::isnan(difference)) return difference;
    worst = std::max(worst, difference);
  }
  const auto [low, high] = std::ranges::minmax(expected.values());
  return worst / (high - low);
}

// A few roundings of the format in which activations and the cache are kept. In float32 the order
// of the sums matters more than that.
inline double tolerance_of(DType dtype) {
  if (dtype == DType::kF32) return 1e-5;
  return 4 * (dtype == DType::kF16 ? 0x1p-11 : 0x1p-8);
}

// Coarse rounding moves the logits so far that it would hide a fault. So each op is held instead to
// a reference that rounds the same inputs in the same way.
inline std::optional<std::string> first_fault(const graph::Graph& graph,
                                              const backends::cpu::Options& options,
                                              const std::vector<TokenId>& tokens,
                                              const graph::Adapter* adapter = nullptr) {
  ThreadPool pool(1);
  const auto backend = backends::cpu::make_backend(graph, options, pool);
  EXPECT_EQ(backend->rounding().cache, options.cache.value_or(options.dtype));
  if (options.activation_bits) {
    EXPECT_EQ(8 * backend->rounding().terms, options.activation_bits);
  }
  return verify::trace_drift(*backend, options.capacity, tokens, pool, adapter).fault;
}

// Rounding can send a token to another expert, so only in float32 are the logits compared.
inline void expect_agreement(const graph::Graph& graph, size_t length, size_t chunk,
                             const graph::Adapter* adapter = nullptr) {
  namespace cpu = backends::cpu;
  ThreadPool pool(2);
  const std::vector<TokenId> tokens = random_tokens(length, graph.vocabulary_size());
  const auto options = [&](DType dtype) {
    return sized_for(graph, {dtype, {}, cpu::select_kernels()}, length, chunk);
  };
  const auto run = [&](backends::Backend& backend, size_t step) {
    const auto loaded = adapter != nullptr ? backend.load(*adapter) : nullptr;
    return logits_of(backend, tokens, step, options(DType::kF32).capacity.state_blocks,
                     loaded.get());
  };
  EXPECT_LE(relative_error(run(*cpu::make_backend(graph, options(DType::kF32), pool), chunk),
                           run(*backends::reference::make_backend(graph, pool), length)),
            tolerance_of(DType::kF32));
  for (const DType dtype : {DType::kF32, DType::kBf16}) {
    EXPECT_EQ(first_fault(graph, options(dtype), tokens, adapter), std::nullopt) << name_of(dtype);
  }
}

}  // namespace isoline::test
