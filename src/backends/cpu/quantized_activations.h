#pragma once

#include <vector>

#include "backends/cpu/fused_op.h"
#include "base/range.h"

namespace isoline::backends::cpu {

// Rounds rows of inputs to one form.
class RowQuantizer {
 public:
  RowQuantizer(const InputForm& form, Resources& resources);

  const InputForm& form() const { return *form_; }
  // Writes its part of `out`, which is [scales][rows][residual terms]. Uses the thread's scratch.
  void round(Destination x, size_t row, size_t rows, Range scales, std::byte* out,
             size_t thread) const;
  Range all_scales() const { return {0, form_->blocks.scales()}; }

 private:
  const InputForm* form_;
  const Resources* resources_;
  const float* factors_ = nullptr;
  std::vector<float> reordered_factors_;  // In place of those, unless the blocks are in order.
};

// One value, rounded once a step for each form in which integer matrices take it.
class QuantizedActivations {
 public:
  QuantizedActivations(const Activation& x, Resources& resources) : x_(x), resources_(resources) {}

  // Returns the form's offset in the shared scratch.
  size_t add(const InputForm& form);
  void prepare(size_t rows) const;

 private:
  struct Entry {
    RowQuantizer quantizer;
    size_t offset;
  };

  Activation x_;
  Resources& resources_;
  std::vector<Entry> entries_;
  ScratchLayout layout_;
};

}  // namespace isoline::backends::cpu
