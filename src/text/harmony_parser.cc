#include "text/harmony_parser.h"

#include <utility>

#include "base/strings.h"

namespace isoline::text {
namespace {

constexpr std::string_view kBodyStart = "<|message|>";
constexpr std::string_view kChannelStart = "<|channel|>";
constexpr std::string_view kRecipientStart = "to=";
constexpr std::string_view kFunctions = "functions.";
constexpr size_t kMaxHeaderBytes = 1024;

// What follows `start` in a header, up to the next token or the name of a content type.
std::string_view header_field(std::string_view header, std::string_view start) {
  const size_t at = header.find(start);
  if (at == header.npos) return {};
  header.remove_prefix(at + start.size());
  header = trim(header.substr(0, header.find("<|")));
  for (const std::string_view type : {" json", " code"}) {
    if (header.ends_with(type)) header.remove_suffix(type.size());
  }
  return header;
}

bool may_be_header(std::string_view text) {
  const auto fits = [rest = trim(text)](std::string_view start) {
    return start.starts_with(rest) || rest.starts_with(start);
  };
  return text.size() <= kMaxHeaderBytes && (fits("<|") || fits(kRecipientStart));
}

}  // namespace

void HarmonyParser::push(std::string_view text, std::vector<ReplyPart>& parts) {
  for (const char byte : text) {
    held_ += byte;
    kind_ ? read_body(parts) : read_header(parts);
  }
}

void HarmonyParser::finish(std::vector<ReplyPart>& parts) {
  if (kind_ && !held_.starts_with("<|end|>")) emit(held_, parts);
  held_.clear();
}

void HarmonyParser::read_header(std::vector<ReplyPart>& parts) {
  using enum ReplyPart::Kind;
  if (!may_be_header(held_)) {
    open_message(kContent);
    return emit(std::exchange(held_, {}), parts);
  }
  if (!held_.ends_with(kBodyStart)) return;
  const std::string header = std::exchange(held_, {});
  const std::string_view channel = header_field(header, kChannelStart);
  std::string_view recipient = header_field(header, kRecipientStart);
  if (recipient.starts_with(kFunctions)) recipient.remove_prefix(kFunctions.size());
  if (!recipient.empty() && takes_calls_) {
    append_part(parts, kCall, recipient);
    arguments_ = {};
    return open_message(kArguments);
  }
  open_message(channel.starts_with("analysis") || !recipient.empty() ? kReasoning : kContent);
  is_final_ = channel.starts_with("final");
}

void HarmonyParser::open_message(ReplyPart::Kind kind) {
  kind_ = kind;
  needs_break_ = kind != ReplyPart::Kind::kArguments && begun_.contains(kind);
}

void HarmonyParser::read_body(std::vector<ReplyPart>& parts) {
  const bool may_end = !is_final_ && !(in_call() && arguments_.in_string());
  if (may_end && held_ == next_message_) {
    held_.clear();
    return kind_.reset();
  }
  size_t size = may_end ? 0 : held_.size();
  while (!next_message_.starts_with(std::string_view(held_).substr(size))) ++size;
  emit(held_.substr(0, size), parts);
  held_.erase(0, size);
}

void HarmonyParser::emit(std::string_view text, std::vector<ReplyPart>& parts) {
  if (text.empty()) return;
  if (std::exchange(needs_break_, false)) append_part(parts, *kind_, "\n");
  begun_.insert(*kind_);
  for (const char byte : in_call() ? text : "") arguments_.read(byte);
  append_part(parts, *kind_, text);
}

}  // namespace isoline::text
