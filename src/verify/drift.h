#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backends/interface/backend.h"
#include "base/thread_pool.h"

namespace isoline::verify {

// How a backend and the reference move apart, op by op, as each runs a sequence on its own.
struct Drift {
  struct Op {
    std::string description;
    std::optional<size_t> layer;
    // At the worst token: the length of the difference, over that of the reference's output.
    double error = 0;
  };

  std::vector<Op> ops;  // In the order of execution. The last gives the logits.
  // The first op that is wrong even on the same inputs as the reference, if any is.
  std::optional<std::string> fault;

  // Says which op first drifted. Errors up to `allowed` do not count.
  std::string explain(double allowed) const;
};

// Runs the last token in decode, and those before it in prefill. Overwrites the cache.
Drift trace_drift(backends::Backend& backend, const backends::Capacity& capacity,
                  const std::vector<TokenId>& tokens, ThreadPool& pool,
                  const graph::Adapter* adapter = nullptr);

}  // namespace isoline::verify
