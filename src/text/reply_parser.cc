#include "text/reply_parser.h"

#include <algorithm>
#include <utility>

#include "base/json.h"
#include "base/strings.h"

namespace isoline::text {

using enum ReplyPart::Kind;

// What turns out to be no call is read again, which a perverse reply could make quadratic.
constexpr size_t kMaxRereadBytes = size_t{1} << 24U;

bool ends_in_reasoning(std::string_view text, const ReasoningFormat& markers) {
  const size_t open = text.rfind(markers.open);
  return open != text.npos && text.find(markers.close, open) == text.npos;
}

const ReasoningFormat* find_reasoning_format(std::string_view name) {
  for (const ReasoningFormat& format : kReasoningFormats) {
    if (std::ranges::count(split(format.names, " "), name) > 0) return &format;
  }
  return nullptr;
}

ReplyParser::ReplyParser(ReplyFormat format)
    : format_(std::move(format)), in_reasoning_(format_.reasoning == Reasoning::kOpen) {
  if (format_.markers->is_harmony()) {
    std::optional<ReplyPart::Kind> open;
    if (format_.reasoning != Reasoning::kIfOpened) open = in_reasoning_ ? kReasoning : kContent;
    harmony_.emplace(*format_.markers, format_.tools != nullptr, open);
  }
  if (!format_.tools) return;
  const CallFormat& calls = *format_.tools->format;
  openings_ = {openings_of(calls, false), openings_of(calls, true)};
  for (const auto text : {calls.close, calls.separator, calls.list_close, calls.other_close})
    std::ranges::copy(split(text, kAsciiSpace), std::back_inserter(fillers_));
}

void ReplyParser::push(std::string_view text, std::vector<ReplyPart>& parts) {
  parts_ = &parts;
  if (harmony_) {
    std::vector<ReplyPart> read;
    harmony_->push(text, read);
    return add_harmony_parts(read);
  }
  pending_.assign(text.rbegin(), text.rend());
  read_pending();
}

void ReplyParser::finish(bool is_whole, std::vector<ReplyPart>& parts) {
  parts_ = &parts;
  if (harmony_) {
    std::vector<ReplyPart> read;
    harmony_->finish(read);
    return add_harmony_parts(read);
  }
  while (reader_ || !marker_.empty() || held_) {
    if (reader_) {
      finish_call(is_whole);
    } else if (!marker_.empty() && !is_whole && after_call_ && !in_reasoning_) {
      marker_.clear();  // The start of a closing tag.
    } else if (!marker_.empty()) {
      unread(marker_.substr(1));
      pass_on(std::exchange(marker_, {}).front());
    } else {
      const bool is_plain = !held_->is_quoted;
      settle_held(held_->are_offered ? is_whole || is_plain : is_whole && is_plain && starts_line_);
    }
    read_pending();
  }
  emit({});
}

void ReplyParser::add_harmony_parts(const std::vector<ReplyPart>& parts) {
  for (const auto& [kind, text] : parts) {
    if (kind == kCall) {
      add_call({text});
    } else if (kind == kArguments) {
      add_arguments(text);
    } else {
      in_reasoning_ = kind == kReasoning;
      emit(text);
    }
  }
}

void ReplyParser::unread(std::string_view text) {
  pending_.append(text.rbegin(), text.rend());
  reread_ += text.size();
}

void ReplyParser::read_pending() {
  while (!pending_.empty()) {
    const char byte = pending_.back();
    pending_.pop_back();
    reader_ ? read_call(byte) : read_text(byte);
  }
}

void ReplyParser::read_text(char byte) {
  if (held_ && !held_->sequel.empty()) {
    held_->sequel += byte;
    if (!is_ascii_space(byte)) settle_held(false);
    return;
  }
  if (gap_left_ > 0 && byte == kThinkGap[kThinkGap.size() - gap_left_]) {
    --gap_left_;
    return;
  }
  gap_left_ = 0;

  marker_ += byte;
  if (read_marker()) return;
  unread(marker_.substr(1));
  const char first = std::exchange(marker_, {}).front();
  const auto may_open = [&](const std::string& opening) {
    return opening.empty() ? !is_ascii_space(first) : opening.front() == first;
  };
  const bool opens =
      looks_for_calls() && std::ranges::any_of(openings_[in_list_ ? 1 : 0], may_open);
  opens ? open_call(first) : pass_on(first);
}

// Returns false if `marker_` is neither a marker nor the start of one.
bool ReplyParser::read_marker() {
  bool may_be_marker = false;
  const auto is = [&](std::string_view marker) {
    may_be_marker = may_be_marker || marker.starts_with(marker_);
    return marker == marker_;
  };
  if (at_start_ && format_.reasoning != Reasoning::kNone && is(format_.markers->open)) {
    in_reasoning_ = true;
    if (!format_.reports_reasoning) emit(marker_);
  } else if (in_reasoning_ && is(format_.markers->close)) {
    if (held_) {
      held_->sequel = marker_;
    } else {
      emit(format_.reports_reasoning ? "" : marker_);
      in_reasoning_ = in_list_ = false;
      starts_line_ = true;
      spans_ = {};
      gap_left_ = format_.constrained && format_.reports_reasoning ? kThinkGap.size() : 0;
    }
  } else if (after_call_ && std::ranges::any_of(fillers_, is)) {
    in_list_ = in_list_ && marker_ != format_.tools->format->list_close;
    if (held_) {
      held_->text += marker_;
      held_->ends_line = false;
    }
  } else {
    return may_be_marker;
  }
  at_start_ = false;
  marker_.clear();
  return true;
}

bool ReplyParser::looks_for_calls() const {
  if (!format_.tools || reread_ > kMaxRereadBytes) return false;
  if (format_.constrained && spans_.in_code()) return false;
  if (in_reasoning_) return format_.tools->format->may_interrupt_reasoning();
  return format_.content != ReplyFormat::Content::kContentOrCalls || !has_content_;
}

bool ReplyParser::is_offered(const std::string& name) const {
  return format_.tools->parameters.contains(name);
}

void ReplyParser::open_call(char byte) {
  const bool is_doubtful =
      is_quoted() || held_ || !(format_.constrained || starts_line_ || after_call_);
  reader_ = std::make_unique<CallReader>(
      CallContext{*format_.tools, format_.constrained, is_doubtful}, openings_[in_list_ ? 1 : 0]);
  read_call(byte);
}

void ReplyParser::read_call(char byte) {
  const CallReader::Status status = reader_->read(byte);
  if (!is_committed_) {
    unproven_ += byte;
    const Call& call = reader_->call();
    if (!may_be_call()) return abandon_call();
    if (call.has_begun && !reader_->is_doubtful() && is_offered(call.name)) {
      commit_call();
    } else if (status == CallReader::Status::kEnded && Json::accept(call.arguments)) {
      if (!held_) held_ = Held{.is_quoted = is_quoted()};
      held_->text += std::exchange(unproven_, {});
      held_->calls.push_back(call);
      held_->are_offered = held_->are_offered && is_offered(call.name);
      held_->ends_line = false;
      return close_call();
    } else {
      if (status != CallReader::Status::kReading) abandon_call();
      return;
    }
  }
  add_arguments(reader_->take_arguments());
  if (status != CallReader::Status::kReading) close_call();
  if (status == CallReader::Status::kEndedBefore) unread({&byte, 1});
}

bool ReplyParser::may_be_call() const {
  const CallFormat& format = *format_.tools->format;
  const Call& call = reader_->call();
  if (format_.constrained) {
    // Any other spelling was free text to the grammar.
    if (after_call_ && !in_reasoning_) return true;
    const bool needs_name = call.name.empty() && format.marker().empty();
    const std::string expected = needs_name ? format.opening() : format.trigger(call.name);
    return (unproven_.starts_with(expected) || expected.starts_with(unproven_)) &&
           (call.name.empty() || is_offered(call.name));
  }
  // A value may quote the marker, but the real one ends its line, and the answer must not wait.
  const std::string_view read(unproven_.data(), unproven_.size() - 1);
  const bool follows_marker =
      read.ends_with('\n') && read.substr(0, read.size() - 1).ends_with(format_.markers->close);
  if (in_reasoning_ && follows_marker && unproven_.back() != '<') return false;
  if (call.name.empty() || is_offered(call.name)) return true;
  // A model may make up a tool, and its client should get to tell it so.
  const bool is_marked = !format.marker().empty() &&
                         (format.other_open.empty() || !unproven_.starts_with(format.other_open));
  return in_list_ || is_marked;
}

void ReplyParser::commit_call() {
  is_committed_ = true;
  unproven_.clear();
  add_call({reader_->call().name});
}

void ReplyParser::close_call() {
  reader_.reset();
  is_committed_ = at_start_ = false;
  after_call_ = true;
  in_list_ = !format_.tools->format->list_open.empty();
}

void ReplyParser::abandon_call() {
  reader_.reset();
  unread(std::string_view(unproven_).substr(1));
  pass_on(std::exchange(unproven_, {}).front());
}

void ReplyParser::finish_call(bool is_whole) {
  if (!is_committed_) {
    const CallFormat& format = *format_.tools->format;
    const Call& call = reader_->call();
    const bool is_marked = !format.marker().empty();
    if (is_whole || is_quoted()) return abandon_call();
    if (is_offered(call.name) && (call.has_begun || is_marked || format_.constrained)) {
      if (held_) settle_held(true);
      commit_call();
    } else if (after_call_ || (format_.constrained && is_marked)) {
      unproven_.clear();  // The start of a call that was cut short.
      return reader_.reset();
    } else {
      return abandon_call();
    }
  }
  const std::string rest = reader_->finish(is_whole && reread_ <= kMaxRereadBytes);
  add_arguments(reader_->take_arguments());
  rest.empty() ? close_call() : unread(rest);
}

void ReplyParser::add_call(const Call& call) {
  space_.clear();
  if (++calls_ == 1 || !format_.single_call) append_part(*parts_, kCall, call.name);
  add_arguments(call.arguments);
}

void ReplyParser::add_arguments(std::string_view arguments) {
  if (calls_ == 1 || !format_.single_call) append_part(*parts_, kArguments, arguments);
}

// If these are no calls, the marker in them was the real one.
bool ReplyParser::held_past_reasoning(const Held& held) const {
  return in_reasoning_ && !format_.constrained &&
         held.text.find(format_.markers->close) != held.text.npos;
}

void ReplyParser::settle_held(bool are_calls) {
  const Held held = *std::exchange(held_, std::nullopt);
  if (are_calls) {
    for (const Call& call : held.calls) add_call(call);
  } else if (held_past_reasoning(held)) {
    after_call_ = in_list_ = false;
    unread(held.text.substr(1) + held.sequel);
    return pass_on(held.text.front());
  } else {
    after_call_ = in_list_ = false;
    // The grammar's free text starts afresh after a call.
    if (!format_.constrained) std::ranges::for_each(held.text, [&](char c) { spans_.read(c); });
    starts_line_ = held.ends_line;
    emit(held.text);
  }
  unread(held.sequel);
}

void ReplyParser::pass_on(char byte) {
  const bool is_space = is_ascii_space(byte);
  if (held_ && is_space) {
    held_->text += byte;
    held_->ends_line = held_->ends_line || byte == '\n';
    return;
  }
  if (held_ && held_past_reasoning(*held_)) {
    held_->text += byte;
    return settle_held(false);
  }
  if (held_) settle_held(!held_->is_quoted && held_->are_offered && held_->ends_line);

  at_start_ = at_start_ && is_space && format_.reasoning == Reasoning::kOpen;
  starts_line_ = byte == '\n' || (starts_line_ && is_space);
  spans_.read(byte);
  if (is_space && looks_for_calls()) {
    if (!after_call_) space_ += byte;
    return;
  }
  if (after_call_ && has_content_) space_ = "\n";  // It parts the texts around the calls.
  after_call_ = in_list_ = false;
  has_content_ = !in_reasoning_;
  emit({&byte, 1});
}

void ReplyParser::emit(std::string_view text) {
  const bool is_reasoning = in_reasoning_ && format_.reports_reasoning;
  const std::string all = std::exchange(space_, {}).append(text);
  if (is_reasoning || format_.content != ReplyFormat::Content::kNoContent)
    append_part(*parts_, is_reasoning ? kReasoning : kContent, all);
}

}  // namespace isoline::text
