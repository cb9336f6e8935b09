#include "backends/cpu/activations.h"

#include <algorithm>
#include <map>

#include "base/arithmetic.h"

namespace isoline::backends::cpu {

using graph::ValueId;

Matrix Activation::copy(const Step& step) const {
  Matrix matrix(rows(step), value.width);
  const DType stored = encoding == Encoding::kBf16 ? DType::kBf16 : DType::kF32;
  for (size_t row = 0; row < matrix.rows(); ++row) widen(stored, at(row).data, matrix.row(row));
  return matrix;
}

Activations::Activations(const graph::Graph& graph, const std::vector<graph::Group>& groups,
                         const Precision& precision, const Capacity& capacity)
    : values_(graph.values.size()) {
  const std::vector<bool> rounded = graph::rounded_values(graph);
  const std::map<ValueId, size_t> buffer_of = assign_buffers(graph, groups);

  std::vector<size_t> sizes;
  for (const auto& [id, buffer] : buffer_of) {
    Activation& activation = values_[id];
    activation.value = graph.values[id];
    if (rounded[id]) activation.encoding = precision.operands;
    activation.stride = Activation::stride_for(activation.value.width, activation.encoding);
    activation.most_rows =
        activation.value.axis == graph::Axis::kTokens ? capacity.tokens : capacity.outputs;
    sizes.resize(std::max(sizes.size(), buffer + 1));
    sizes[buffer] = std::max(sizes[buffer], activation.most_rows * activation.stride);
  }
  for (const size_t size : sizes) {
    buffers_.emplace_back(size);
    bytes_ += size;
  }
  for (const auto& [id, buffer] : buffer_of) values_[id].data = buffers_[buffer].data();
}

}  // namespace isoline::backends::cpu
