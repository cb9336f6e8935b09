#include "text/reply_parser.h"

#include <utility>

#include "base/strings.h"

namespace isoline::text {

using enum ReplyPart::Kind;

void append_part(std::vector<ReplyPart>& parts, ReplyPart::Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (kind == kCall || parts.empty() || parts.back().kind != kind) parts.push_back({kind, ""});
  parts.back().text += text;
}

bool ends_in_reasoning(std::string_view text) {
  const size_t open = text.rfind(kThinkOpen);
  return open != text.npos && text.find(kThinkClose, open) == text.npos;
}

ReplyParser::ReplyParser(ReplyFormat format)
    : format_(std::move(format)),
      channel_(format_.reasoning == Reasoning::kOpen ? kReasoning : kContent) {}

void ReplyParser::push(std::string_view text, std::vector<ReplyPart>& parts) {
  parts_ = &parts;
  read(text);
}

void ReplyParser::finish(std::vector<ReplyPart>& parts) {
  parts_ = &parts;
  while (call_ && !call_is_open_) read(abandon_call());
  if (call_) {
    call_->cut_short();
    if (!format_.single_call || calls_ == 1)
      append_part(parts, kArguments, call_->take_arguments());
    call_.reset();
  }
  pass_on(std::exchange(marker_, {}));
  append_part(parts, channel_, std::exchange(space_, {}));
}

void ReplyParser::read(std::string_view text) {
  std::string replay;  // What was taken for a call is read again as text, with what follows it.
  while (!text.empty()) {
    const char byte = text.front();
    text.remove_prefix(1);
    if (!call_) {
      read_text(byte);
    } else if (!read_call(byte)) {
      replay = abandon_call() + std::string(text);
      text = replay;
    }
  }
}

// Some models make a call before they close their reasoning.
bool ReplyParser::looks_for_calls() const {
  if (!format_.tools) return false;
  return in_reasoning() ? format_.tools->has_tags() : !(format_.content_or_calls && has_content_);
}

void ReplyParser::read_text(char byte) {
  if (gap_left_ > 0 && byte == kThinkGap[kThinkGap.size() - gap_left_]) {
    --gap_left_;
    return;
  }
  gap_left_ = 0;
  marker_ += byte;
  while (!marker_.empty()) {
    bool may_be_marker = false;
    const auto is = [&](std::string_view marker, bool expected) {
      may_be_marker = may_be_marker || (expected && marker.starts_with(marker_));
      return expected && marker == marker_;
    };
    if (is(kThinkOpen, at_start_ && format_.reasoning != Reasoning::kNone)) {
      channel_ = kReasoning;
    } else if (is(kThinkClose, in_reasoning())) {
      append_part(*parts_, kReasoning, std::exchange(space_, {}));
      channel_ = kContent;
      gap_left_ = format_.constrained ? kThinkGap.size() : 0;
    } else if (looks_for_calls() && is(format_.tools->opening(), true)) {
      open_call(format_.tools->opening());
    } else if (looks_for_calls() &&
               is(kFunctionOpen,
                  format_.tools->syntax == CallSyntax::kQwenXml && !in_reasoning())) {
      open_call(kFunctionOpen);  // Qwen3-Coder often leaves out the outer tag.
    } else if (looks_for_calls() && is(format_.tools->filler(after_call_), true)) {
      // It only stands between calls.
    } else if (may_be_marker) {
      return;
    } else {
      pass_on(marker_.substr(0, 1));
      marker_.erase(0, 1);
      continue;
    }
    at_start_ = false;
    marker_.clear();
  }
}

void ReplyParser::open_call(std::string_view opening) {
  call_ = format_.tools->read_call();
  unproven_ = opening_ = opening;
  if (opening != kFunctionOpen) return;
  for (const char byte : opening) call_->read(byte);
}

// Returns false if what began as a call is none.
bool ReplyParser::read_call(char byte) {
  const CallReader::Status status = call_->read(byte);
  if (!call_is_open_) {
    unproven_ += byte;
    if (!call_->name()) return status == CallReader::Status::kReading;
    if (opening_ == kFunctionOpen && !format_.tools->parameters.contains(*call_->name()))
      return false;
    call_is_open_ = true;
    space_.clear();
    ++calls_;
    if (!format_.single_call || calls_ == 1) append_part(*parts_, kCall, *call_->name());
  }
  const std::string arguments = call_->take_arguments();
  if (!format_.single_call || calls_ == 1) append_part(*parts_, kArguments, arguments);
  if (status != CallReader::Status::kReading) {
    call_.reset();
    call_is_open_ = false;
    after_call_ = true;
  }
  if (status == CallReader::Status::kEndedBefore) read_text(byte);
  return true;
}

// Passes on the opening as text, and returns the rest.
std::string ReplyParser::abandon_call() {
  call_.reset();
  pass_on(opening_);
  return unproven_.substr(opening_.size());
}

void ReplyParser::pass_on(std::string_view text) {
  if (text.empty()) return;
  const bool is_space = trim(text).empty();
  at_start_ = at_start_ && is_space && format_.reasoning == Reasoning::kOpen;
  if (is_space && looks_for_calls()) {
    if (!after_call_) space_ += text;
    return;
  }
  after_call_ = false;
  has_content_ = !in_reasoning();
  append_part(*parts_, channel_, std::exchange(space_, {}).append(text));
}

}  // namespace isoline::text
