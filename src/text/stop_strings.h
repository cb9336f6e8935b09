#pragma once

#include <optional>
#include <string>
#include <vector>

namespace isoline::text {

// Passes text on up to the first stop string, holding back whatever might be the start of one.
// The result does not depend on how the text is cut into pieces.
class StopStrings {
 public:
  // No stop may be empty. With `keep_stop`, the matched string is passed on too.
  StopStrings(std::vector<std::string> stops, bool keep_stop)
      : stops_(std::move(stops)), keep_stop_(keep_stop) {}

  // Returns what is now safe to show. Must not be called after a match.
  std::string push(std::string_view text);
  // Releases what was held back.
  std::string finish() { return std::move(held_); }

  // The stop that ended first; of two that end together, the one listed first.
  const std::optional<std::string>& matched() const { return matched_; }

 private:
  std::vector<std::string> stops_;
  bool keep_stop_;
  std::string held_;
  std::optional<std::string> matched_;
};

}  // namespace isoline::text
