#pragma once

#include <vector>

#include "backends/cpu/stage.h"

namespace isoline::backends::cpu {

// One value, rounded once a step for each form in which integer matrices take it.
class RoundedInputs {
 public:
  RoundedInputs(const Activation& x, Resources& resources) : x_(x), resources_(resources) {}

  // Returns the form's offset in the shared scratch.
  size_t add(const InputForm& form);
  void prepare(size_t rows) const;

 private:
  struct Entry {
    const InputForm* form;
    size_t offset;
    std::vector<float> factors;  // In the order of the runs.
  };

  void round_row(const Entry& entry, size_t row, size_t rows, size_t thread) const;

  Activation x_;
  Resources& resources_;
  std::vector<Entry> entries_;
  ScratchLayout layout_;
};

}  // namespace isoline::backends::cpu
