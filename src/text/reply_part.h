#pragma once

#include <string>
#include <vector>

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
inline void append_part(std::vector<ReplyPart>& parts, ReplyPart::Kind kind,
                        std::string_view text) {
  if (text.empty()) return;
  if (kind == ReplyPart::Kind::kCall || parts.empty() || parts.back().kind != kind)
    parts.push_back({kind, ""});
  parts.back().text += text;
}

}  // namespace isoline::text
