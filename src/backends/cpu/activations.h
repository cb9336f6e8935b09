#pragma once

#include <vector>

#include "backends/cpu/precision.h"
#include "backends/interface/backend.h"
#include "base/memory.h"

namespace isoline::backends::cpu {

// Where a value lives during a step. Rows have room for whole panels.
struct Activation {
  std::byte* data = nullptr;
  size_t stride = 0;  // In bytes.
  Encoding encoding = Encoding::kF32;
  graph::Value value;
  size_t most_rows = 0;

  static constexpr size_t stride_for(size_t width, Encoding encoding) {
    constexpr size_t kPadding =
        64;  // Keeps the rows of a tile from all falling into one cache set.
    return round_up(width, kPanelWidth) * size_of(encoding) + kPadding;
  }

  size_t rows(const Step& step) const {
    return value.axis == graph::Axis::kTokens ? step.tokens.size() : step.outputs.size();
  }
  Destination at(size_t row, size_t column = 0) const {
    return {data + row * stride + column * size_of(encoding), encoding};
  }
  float* floats(size_t row, size_t column = 0) const {
    return reinterpret_cast<float*>(at(row, column).data);
  }
  Matrix copy(const Step& step) const;
};

// The memory plan: values that are never alive together share a buffer, and a value that only
// enters matmuls is stored rounded, ready for them.
class Activations {
 public:
  Activations(const graph::Graph& graph, const std::vector<graph::Group>& groups,
              const Precision& precision, const Capacity& capacity);

  const Activation& operator[](graph::ValueId id) const { return values_[id]; }
  size_t bytes() const { return bytes_; }

 private:
  std::vector<Activation> values_;
  std::vector<PageBuffer> buffers_;
  size_t bytes_ = 0;
};

}  // namespace isoline::backends::cpu
