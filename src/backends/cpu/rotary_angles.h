#pragma once

#include <map>
#include <vector>

#include "backends/cpu/kernels/kernels.h"
#include "backends/interface/step.h"
#include "base/thread_pool.h"
#include "graph/graph.h"

namespace isoline::backends::cpu {

// The cosines and sines for the tokens of the current step, shared by all layers. Computing them
// afresh costs next to nothing, where a table for every position would take tens of megabytes.
class RotaryAngles {
 public:
  RotaryAngles(const graph::Graph& graph, size_t max_tokens);

  void prepare(const Step& step, ThreadPool& pool);

  // A row for each token: the cosines, then the sines. It stays in place from step to step.
  MatrixView operator[](const graph::Rotary& rotary) const { return tables_.at(&rotary).view(); }

  size_t position_of(size_t row) const { return positions_[row]; }

  // Turns one head of a row, which may be in place. `distance` is that within a pair.
  static void rotate(const Kernels& kernels, std::span<const float> angles, size_t distance,
                     const float* head, size_t size, float* out) {
    const size_t half = angles.size() / 2;
    for (size_t pair = 0; pair < half; pair += distance) {
      kernels.rotate(head + 2 * pair, &angles[pair], &angles[half + pair], distance,
                     out + 2 * pair);
    }
    if (head != out) std::copy(head + angles.size(), head + size, out + angles.size());
  }

 private:
  std::map<const graph::Rotary*, Matrix> tables_;
  std::vector<size_t> positions_;
};

}  // namespace isoline::backends::cpu
