#pragma once

#include <algorithm>
#include <vector>

#include "backends/cpu/fused_op.h"

namespace isoline::backends::cpu {

// One input of an attention group, read a head at a time through the norm and the rotation that
// were fused in front of it.
class HeadSource {
 public:
  HeadSource(const graph::Group& group, graph::ValueId value, size_t head_size,
             const Resources& resources)
      : kernels_(resources.kernels), adapted_(resources.adapted), head_size_(head_size) {
    while (const graph::Node* node = group.producer(value)) {
      if (const auto* rope = node->as<graph::Rope>()) {
        angles_ = resources.angles[*rope->rotary];
        distance_ = rope->rotary->distance();
      }
      if (const auto* norm = node->as<graph::Norm>()) {
        norm_weight_ = norm->gains();
        norm_ = node->output;
        epsilon_ = norm->epsilon;
      }
      value = node->inputs[0];
    }
    input_ = resources.activations[value];
  }

  // Writes the head times `scale`. `temporary` has room for one head.
  void read(size_t row, size_t head, float scale, float* temporary, Destination out) const {
    const float* x = input_.floats(row, head * head_size_);
    // Rows are pages apart, so the processor would not look ahead by itself.
    const float* later = input_.floats(std::min(row + 4, input_.most_rows - 1), head * head_size_);
    for (size_t i = 0; i < head_size_; i += 16) __builtin_prefetch(later + i);
    if (!norm_weight_.empty()) {
      const PackedDelta* delta = adapted_.delta_of(graph::Axis::kTokens, row, norm_);
      kernels_.rms_norm(x, (delta != nullptr ? delta->norm_weight : norm_weight_).data(),
                        head_size_, epsilon_, as_floats(temporary));
      x = temporary;
    }
    if (angles_.data != nullptr) {
      RotaryAngles::rotate(kernels_, angles_.row(row), distance_, x, head_size_, temporary);
      x = temporary;
    }
    kernels_.encode(x, head_size_, scale, out);
  }

 private:
  const Kernels& kernels_;
  const AdaptedRows& adapted_;
  size_t head_size_;
  Activation input_;
  graph::ValueId norm_ = 0;
  std::vector<float> norm_weight_;
  float epsilon_ = 0;
  MatrixView angles_;
  size_t distance_ = 0;
};

}  // namespace isoline::backends::cpu
