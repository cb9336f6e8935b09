#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "text/code_spans.h"
#include "text/harmony_parser.h"
#include "text/markers.h"
#include "text/reply_part.h"
#include "text/tools/call_reader.h"

namespace isoline::text {

enum class Reasoning : uint8_t {
  kNone,
  kOpen,      // The reply is reasoning until the closing marker.
  kIfOpened,  // Likewise, but only if it starts with the opening one.
};

// Whether the text's last opening marker is still to be closed.
bool ends_in_reasoning(std::string_view text, const ReasoningFormat& markers);

// Null if there is none of that name.
const ReasoningFormat* find_reasoning_format(std::string_view name);

struct ReplyFormat {
  enum class Content : uint8_t {
    kAnyContent,
    kContentOrCalls,  // What follows content is never a call.
    kNoContent,
  };

  Reasoning reasoning = Reasoning::kNone;
  const ReasoningFormat* markers = &kThinkTags;
  bool reports_reasoning = true;       // Else it is content, with its markers.
  bool constrained = false;            // A grammar from reply_grammar.h governs the reply.
  std::shared_ptr<const Tools> tools;  // Null if calls are not looked for.
  bool single_call = false;            // Calls after the first are left out.
  Content content = Content::kAnyContent;
};

// Sorts a model's text into reasoning, content and tool calls as it comes. It reads a byte at a
// time, so how the text is cut into pieces cannot change the result.
//
// Models quote the markup of calls, and draft calls while they reason. Only a call of an offered
// tool that starts a line of the answer's prose is passed on at once. Any other is held back until
// what follows shows whether it was meant.
class ReplyParser {
 public:
  explicit ReplyParser(ReplyFormat format);

  // Each adds to `parts` what has become certain. A reply is whole if the model ended it.
  void push(std::string_view text, std::vector<ReplyPart>& parts);
  void finish(bool is_whole, std::vector<ReplyPart>& parts);

  bool in_reasoning() const {
    return harmony_ ? harmony_->in_reasoning() : in_reasoning_ && (!held_ || held_->sequel.empty());
  }
  bool in_call() const { return harmony_ ? harmony_->in_call() : reader_ != nullptr; }

 private:
  // Complete calls that may yet turn out to be text.
  struct Held {
    std::string text;
    std::vector<Call> calls;
    bool is_quoted = false;  // They are in the reasoning, or in code.
    bool are_offered = true;
    bool ends_line = false;
    std::string sequel;  // The end of the reasoning, and the white space after it.
  };

  void add_harmony_parts(const std::vector<ReplyPart>& parts);
  void unread(std::string_view text);
  void read_pending();
  void read_text(char byte);
  bool read_marker();
  bool looks_for_calls() const;
  bool is_quoted() const { return in_reasoning_ || spans_.in_code(); }
  bool is_offered(const std::string& name) const;

  void open_call(char byte);
  void read_call(char byte);
  bool may_be_call() const;
  void commit_call();
  void close_call();
  void abandon_call();
  void finish_call(bool is_whole);
  void add_call(const Call& call);
  void add_arguments(std::string_view arguments);
  bool held_past_reasoning(const Held& held) const;
  void settle_held(bool are_calls);

  void pass_on(char byte);
  void emit(std::string_view text);

  ReplyFormat format_;
  std::optional<HarmonyParser> harmony_;              // If set, it reads the whole reply.
  std::array<std::vector<std::string>, 2> openings_;  // Outside a list of calls, and inside.
  std::vector<std::string_view> fillers_;             // What may follow a call, and means nothing.
  std::vector<ReplyPart>* parts_ = nullptr;

  std::string pending_;  // Still to be read, in reverse.
  size_t reread_ = 0;    // Bytes.

  bool in_reasoning_;
  bool at_start_ = true;
  bool starts_line_ = true;
  bool has_content_ = false;
  CodeSpans spans_;
  size_t gap_left_ = 0;
  std::string marker_;  // Held back: it may be the start of a marker.
  std::string space_;   // Held back: white space next to a call is dropped.

  std::unique_ptr<CallReader> reader_;
  bool is_committed_ = false;
  std::string unproven_;  // What the reader has read, until its call is committed.
  std::optional<Held> held_;
  bool after_call_ = false;
  bool in_list_ = false;
  size_t calls_ = 0;
};

}  // namespace isoline::text
