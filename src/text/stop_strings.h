#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/reply_parser.h"

namespace isoline::text {

// Passes text on up to the first stop string, holding back whatever might be the start of one.
// The result does not depend on how the text is cut into pieces.
class StopStrings {
 public:
  // No stop may be empty. With `keep_stop`, the matched string is passed on too. None matches in
  // the reasoning, or in the white space that follows it.
  StopStrings(std::vector<std::string> stops, bool keep_stop,
              Reasoning reasoning = Reasoning::kNone, const ReasoningFormat& markers = kThinkTags)
      : stops_(std::move(stops)),
        keep_stop_(keep_stop),
        reasoning_(stops_.empty() ? Reasoning::kNone : reasoning),
        markers_(&markers),
        header_(reasoning_ == Reasoning::kNone ? "" : markers.answer_open) {}

  // Returns what is now safe to show. Must not be called after a match.
  std::string push(std::string_view text, bool may_stop = true);
  // Releases what was held back.
  std::string finish() { return std::move(held_); }

  // The stop that ended first; of two that end together, the one listed first.
  const std::optional<std::string>& matched() const { return matched_; }

 private:
  std::string release_reasoning();

  std::vector<std::string> stops_;
  bool keep_stop_;
  Reasoning reasoning_;  // Of the text that is still to come.
  const ReasoningFormat* markers_;
  std::string_view header_;  // What is still to come of the answer's.
  std::string tail_;         // The reasoning's last bytes.
  bool in_gap_ = false;
  std::string held_;
  std::optional<std::string> matched_;
};

}  // namespace isoline::text
