#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "text/tools/tools.h"

namespace isoline::text {

// A stretch of a reply, with what it is.
struct ReplyPart {
  enum class Kind : uint8_t {
    kReasoning,
    kContent,
    kCall,       // Opens a tool call. The text is the tool's name.
    kArguments,  // More of the last call's arguments, which together are a JSON object.
  };

  Kind kind;
  std::string text;

  bool operator==(const ReplyPart&) const = default;
};

// Adds to the last part, if that is of the same kind.
void append_part(std::vector<ReplyPart>& parts, ReplyPart::Kind kind, std::string_view text);

inline constexpr std::string_view kThinkOpen = "<think>";
inline constexpr std::string_view kThinkClose = "</think>";
// What follows kThinkClose in a constrained reply, and is then no part of the content.
inline constexpr std::string_view kThinkGap = "\n\n";

enum class Reasoning : uint8_t {
  kNone,
  kOpen,      // The reply is reasoning until kThinkClose.
  kIfOpened,  // Likewise, but only if it starts with kThinkOpen.
};

// Whether the text's last kThinkOpen is still to be closed.
bool ends_in_reasoning(std::string_view text);

struct ReplyFormat {
  Reasoning reasoning = Reasoning::kNone;
  bool constrained = false;            // A grammar governs what follows the reasoning.
  std::shared_ptr<const Tools> tools;  // Null if calls are not looked for.
  bool single_call = false;            // Calls after the first are left out.
  bool content_or_calls = false;       // What follows content is never a call.
};

// Sorts a model's text into reasoning, content and tool calls as it comes. It reads a byte at a
// time, so how the text is cut into pieces cannot change the result.
class ReplyParser {
 public:
  explicit ReplyParser(ReplyFormat format);

  // Each adds to `parts` what has become certain.
  void push(std::string_view text, std::vector<ReplyPart>& parts);
  void finish(std::vector<ReplyPart>& parts);

  bool in_reasoning() const { return channel_ == ReplyPart::Kind::kReasoning; }
  bool in_call() const { return call_ != nullptr; }

 private:
  void read(std::string_view text);
  void read_text(char byte);
  void open_call(std::string_view opening);
  bool read_call(char byte);
  std::string abandon_call();
  void pass_on(std::string_view text);
  bool looks_for_calls() const;

  ReplyFormat format_;
  ReplyPart::Kind channel_;
  std::vector<ReplyPart>* parts_ = nullptr;
  bool at_start_ = true;
  std::string marker_;  // Held back: it may be the start of a marker.
  std::string space_;   // Held back: white space next to a call is dropped.
  bool after_call_ = false;
  size_t gap_left_ = 0;

  std::unique_ptr<CallReader> call_;
  std::string unproven_;  // The text of what may yet turn out to be no call.
  std::string_view opening_;
  bool has_content_ = false;
  bool call_is_open_ = false;
  size_t calls_ = 0;
};

}  // namespace isoline::text
