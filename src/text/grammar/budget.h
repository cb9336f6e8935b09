#pragma once

#include <cstddef>

#include "base/error.h"

namespace isoline::grammar {

// Bounds the work, and so the time and memory, that one user's constraint can cost.
class Budget {
 public:
  explicit Budget(size_t steps) : limit_(steps) {}

  void spend(size_t steps) {
    spent_ += steps;
    if (spent_ > limit_) reject("is too complex: it takes more than {} steps", limit_);
  }

  size_t spent() const { return spent_; }

 private:
  size_t limit_;
  size_t spent_ = 0;
};

inline constexpr size_t kCompileSteps = 8'000'000;
inline constexpr size_t kMaxNesting = 100;  // Of brackets, in a regular expression or a grammar.

}  // namespace isoline::grammar
