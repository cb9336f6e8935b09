#pragma once

#include <optional>
#include <set>

#include "text/markers.h"
#include "text/reply_part.h"
#include "text/value_scanner.h"

namespace isoline::text {

// Reads a reply in gpt-oss's Harmony format: messages, each with a header that names its channel
// and perhaps its recipient. A message to a function is a call, the analysis channel is reasoning,
// and any other is content.
class HarmonyParser {
 public:
  // Calls are not looked for unless `takes_calls`. A reply may go on with a message that is open.
  HarmonyParser(const ReasoningFormat& markers, bool takes_calls,
                std::optional<ReplyPart::Kind> open)
      : next_message_(markers.close), takes_calls_(takes_calls), kind_(open) {}

  void push(std::string_view text, std::vector<ReplyPart>& parts);
  void finish(std::vector<ReplyPart>& parts);

  bool in_reasoning() const { return kind_ == ReplyPart::Kind::kReasoning; }
  bool in_call() const { return kind_ == ReplyPart::Kind::kArguments; }

 private:
  void read_header(std::vector<ReplyPart>& parts);
  void read_body(std::vector<ReplyPart>& parts);
  void open_message(ReplyPart::Kind kind);
  void emit(std::string_view text, std::vector<ReplyPart>& parts);

  std::string_view next_message_;
  bool takes_calls_;
  std::optional<ReplyPart::Kind> kind_;  // None within a header.
  bool is_final_ = false;                // No message follows this one, whatever it quotes.
  bool needs_break_ = false;             // It has no text yet, and an earlier one of its kind had.
  std::set<ReplyPart::Kind> begun_;
  ValueScanner arguments_;
  std::string held_;
};

}  // namespace isoline::text
