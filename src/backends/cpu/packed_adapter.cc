#include "backends/cpu/packed_adapter.h"

#include <algorithm>

namespace isoline::backends::cpu {
namespace {

std::vector<float> padded(std::vector<float> values) {
  values.resize(round_up(values.size(), kPanelWidth));
  return values;
}

}  // namespace

PackedAdapter::PackedAdapter(const graph::Adapter& adapter, const std::vector<graph::Group>& groups,
                             const Precision& precision)
    : precision_(precision) {
  for (const graph::Group& group : groups) {
    add_group(adapter, group.nodes);
    for (size_t expert = 0; expert < experts_of(group.nodes[0]->op).size(); ++expert) {
      add_group(adapter, group.projections_of(expert));
    }
  }
  size_t bytes = 0;
  for (const auto& matrix : matrices_) bytes += matrix->bytes();
  memory_ = PageBuffer(bytes);
  std::byte* next = memory_.data();
  std::vector<std::byte> buffer;
  for (const auto& [weight, matrix] : std::exchange(pending_, {})) {
    matrix->place(next);
    next += matrix->bytes();
    matrix->pack(weight, 0, weight.rows(), buffer);
  }
}

const PackedMatrix* PackedAdapter::add_matrix(const graph::Weight& weight, DType stored) {
  matrices_.push_back(make_plain_matrix(weight, precision_.weights(stored)));
  pending_.push_back({weight, matrices_.back().get()});
  return matrices_.back().get();
}

void PackedAdapter::add_group(const graph::Adapter& adapter,
                              const std::vector<const graph::Node*>& nodes) {
  Matrix downs;
  std::optional<DType> stored;
  PackedShrink shrink;
  for (const graph::Node* node : nodes) {
    const graph::LoraDelta* delta = adapter.find(*node);
    if (delta == nullptr) continue;
    PackedDelta& packed = deltas_[node->output];
    if (node->as<graph::Norm>() != nullptr) {
      const auto norm = std::get<graph::Norm>(adapter.apply(*node));
      packed.norm_weight = norm.gains();
      packed.bias = norm.biases();
      continue;
    }
    if (delta->weight) packed.weight = add_matrix(*delta->weight, delta->weight->dtype());
    if (delta->bias) packed.bias = padded(delta->bias->read_all());
    if (!delta->low_rank) continue;

    const auto& [down, up, scale, gains] = *delta->low_rank;
    packed.up = add_matrix(up, up.dtype());
    packed.gains = padded(gains);
    packed.first_direction = shrink.scales.size();
    // A matmul reads its inputs in pairs.
    shrink.scales.resize(packed.first_direction + round_up(up.columns(), 2), scale);
    if (node->as<graph::Embedding>() != nullptr) {
      shrink.down = add_matrix(down, down.dtype());
      continue;
    }
    const Matrix rows = down.read_rows(0, down.rows());
    for (size_t i = 0; i < rows.rows(); ++i) downs.append(rows.row(i));
    if (rows.rows() % 2 != 0) downs.append(std::vector<float>(rows.columns()));
    stored = stored.value_or(down.dtype()) == down.dtype() ? down.dtype() : DType::kF32;
  }
  if (stored) shrink.down = add_matrix(checkpoint::weight_of("", std::move(downs)), *stored);
  if (shrink.down == nullptr) return;
  shrink.scales = padded(std::move(shrink.scales));
  widest_shrink_ = std::max(widest_shrink_, shrink.scales.size());
  shrinks_[nodes.front()->output] = std::move(shrink);
}

}  // namespace isoline::backends::cpu
