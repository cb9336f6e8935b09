#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>

namespace isoline::text {

// Follows Markdown's backticks and tildes, to tell code from prose.
class CodeSpans {
 public:
  void read(char32_t character) {
    tildes_ = character == '~' && after_run() == 0 ? std::min(tildes_ + 1, kLongestRun) : 0;
    if (tildes_ == kFence) in_tildes_ = !in_tildes_;
    if (in_tildes_) return;
    if (character == '`') {
      run_ = std::min(run_ + 1, kLongestRun);
      return;
    }
    opened_by_ = after_run();
    run_ = 0;
    // A stray backtick must not turn all that follows into code.
    if (character == '\n' && opened_by_ < kFence) opened_by_ = 0;
  }

  // For the next character, unless that is a backtick.
  bool in_code() const { return in_tildes_ || after_run() > 0; }

  auto operator<=>(const CodeSpans&) const = default;

 private:
  static constexpr uint32_t kFence = 3;
  static constexpr uint32_t kLongestRun = 4;

  uint32_t after_run() const {
    if (opened_by_ == 0) return run_;
    const bool closes = opened_by_ < kFence ? run_ == opened_by_ : run_ >= opened_by_;
    return closes ? 0 : opened_by_;
  }

  uint32_t opened_by_ = 0;  // So many backticks.
  uint32_t run_ = 0;
  uint32_t tildes_ = 0;
  bool in_tildes_ = false;
};

}  // namespace isoline::text
