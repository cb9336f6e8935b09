#pragma once

#include "verify/bounded.h"

#include "backends/interface/step.h"
#include "base/thread_pool.h"
#include "graph/graph.h"

namespace isoline::verify {

// Attention over one layer's int8 cache. It repeats the rounding that int8_cache.h describes, since
// allowing for it would hide faults of a tenth. Steps must be those of one sequence, in order.
class BoundedInt8Attention {
 public:
  explicit BoundedInt8Attention(const graph::KvCache& cache);

  // The queries are scaled already.
  Bounded attend(const graph::Attention& op, const Bounded& queries, const Bounded& keys,
                 const Bounded& values, const backends::Step& step, ThreadPool& pool);

  // Rounded numbers, which a correct backend has within their errors.
  struct Rounded {
    std::vector<float> values;
    std::vector<float> errors;
    float step = 0;
    float step_error = 0;
  };

 private:
  // By position.
  struct Head {
    std::vector<Rounded> keys;    // Rotated.
    std::vector<Rounded> values;  // Rotated back.
  };

  static void attend_row(const Head& head, Range seen, const Rounded& query,
                         std::optional<float> sink, std::span<float> out, std::span<float> errors);

  size_t head_size_;
  std::vector<Head> heads_;
};

}  // namespace isoline::verify
