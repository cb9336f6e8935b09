#pragma once

#include <span>
#include <string_view>

#include "backends/interface/backend.h"
#include "base/thread_pool.h"
#include "verify/self_check_depth.h"

namespace isoline::verify {

inline constexpr std::string_view kSentence =
    "After the rain had stopped, she opened the window and looked out at the garden.";

struct SelfCheckReport {
  size_t values_compared;
  double perplexity;  // Of the prompt.
};

// Runs the start of `prompt` in prefill and in decode, holds every group to the reference, and
// holds decode to prefill bit for bit where the backend promises that. Each bucket is then held to
// the reference too. Fails with the first op, layer, format and kernel that
// diverged. Overwrites the first blocks of the cache.
SelfCheckReport self_check(backends::Backend& backend, const backends::Capacity& capacity,
                           std::span<const TokenId> prompt, Depth depth, ThreadPool& pool);

// Both backends run one graph, so neither can tell if it is the wrong one. Perplexity can.
bool is_near_chance(double perplexity, size_t vocabulary_size);

}  // namespace isoline::verify
