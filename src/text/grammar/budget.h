#pragma once

#include <cstddef>
#include <cstdint>

#include "base/cancellation.h"
#include "base/error.h"

namespace isoline::grammar {

// Work that was to be quick has turned out not to be.
struct TooSlow {};

// Bounds the work, and so the time and memory, that one user's constraint can cost.
class Budget {
 public:
  explicit Budget(size_t steps, size_t quick_steps = SIZE_MAX)
      : limit_(steps), quick_limit_(quick_steps) {}

  void spend(size_t steps) {
    throw_if_cancelled();
    spent_ += steps;
    if (spent_ > quick_limit_) throw TooSlow{};
    if (spent_ > limit_) reject("is too complex: it takes more than {} steps", limit_);
  }

  size_t spent() const { return spent_; }

 private:
  size_t limit_;
  size_t quick_limit_;
  size_t spent_ = 0;
};

inline constexpr size_t kCompileSteps = 8'000'000;
inline constexpr size_t kMaxNesting = 100;  // Of brackets, in a regular expression or a grammar.

}  // namespace isoline::grammar
