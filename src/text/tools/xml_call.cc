#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "text/grammar/json_schema.h"
#include "text/grammar/schema.h"
#include "text/tools/call_reader.h"
#include "text/value_scanner.h"

namespace isoline::text {
namespace {

// A format's tags, without the white space that models vary.
struct Tags {
  explicit Tags(const CallFormat& format)
      : function_open(format.open.substr(format.open.rfind('<'))),
        function_close(split(format.close, kAsciiSpace).front()),
        call_close(split(format.close, kAsciiSpace).back()),
        parameter_open(format.tags.key_open),
        key_close(format.tags.value_open.substr(0, format.tags.value_open.find('>') + 1)),
        value_open(without_spaces(format.tags.value_open)),
        parameter_close(trim(format.tags.value_close)),
        has_newlines(format.tags.value_close.starts_with('\n')) {}

  std::string_view function_open;
  std::string_view function_close;
  std::string_view call_close;
  std::string_view parameter_open;
  std::string_view key_close;
  std::string value_open;
  std::string_view parameter_close;
  bool has_newlines;  // On either side of a value, where they belong to the tags.
  std::array<std::string_view, 3> after_value{parameter_open, function_close, call_close};
  std::array<std::string_view, 4> in_value{parameter_open, parameter_close, function_open,
                                           function_close};
};

constexpr size_t kMaxKeyBytes = 4096;

bool begins_any(std::span<const std::string_view> tags, std::string_view text) {
  return std::ranges::any_of(tags, [&](std::string_view tag) { return tag.starts_with(text); });
}

// A value is written bare, and only the tool's schema tells 12 from "12".
std::string as_json(const std::string& text, unsigned types) {
  // Templates print earlier calls with Python's spelling, and models follow them.
  static const std::map<std::string_view, std::string_view> kPython{
      {"True", "true"}, {"False", "false"}, {"None", "null"}};
  std::string_view spelling = trim(text);
  const bool may_be_text = spelling == "None" && (types & grammar::kString) != 0;
  if (kPython.contains(spelling) && !may_be_text) spelling = kPython.at(spelling);
  if (spelling.starts_with("\xEF\xBB\xBF")) return to_text(text);  // Only the parser skips that.
  try {
    const Json value = parse_json(spelling, "a parameter");
    if (!value.is_string() && (grammar::type_of(value) & types) != 0) return std::string(spelling);
  } catch (const InputError&) {
    return to_text(text);
  }
  return to_text(text);
}

// Writes the parameters as a JSON object. A string is passed on as it comes, up to its first tag.
//
// The notation has no escapes, and a value may quote its tags. So </parameter> ends a value only if
// it closes no <parameter= within the value, and another of the call's tags follows it.
class XmlArgumentReader final : public NotationReader {
 public:
  using NotationReader::NotationReader;

  Status read(char byte) override {
    held_ += byte;
    return value_ ? read_value(byte) : read_between_parameters();
  }

  std::string finish(bool is_whole) override {
    if (!value_) {
      if (is_whole && call().has_begun) write("}");
      return {};
    }
    const size_t end = is_whole ? find_end_of_value() : value_->close.value_or(held_.npos);
    if (end == held_.npos) {
      if (value_->has_tags) add_to_value(held_);
      write(value_->text);
      return {};
    }
    const std::string rest = held_.substr(end);
    end_value(end);
    return is_whole ? rest : "";
  }

 private:
  struct Value {
    unsigned types;
    std::string text;  // What is not written yet.
    bool has_begun = false;
    char opening = 0;  // Its first byte that is not white space.
    ValueScanner scanner;
    bool has_tags = false;
    size_t open_tags = 0;
    std::optional<size_t> close;  // Where in `held_` the tag starts that may end it.
    std::string after_close;
  };

  Status read_between_parameters() {
    if (held_.starts_with(tags_.parameter_open)) {
      if (held_.back() == '>' && without_spaces(held_).ends_with(tags_.value_open)) begin_value();
      // A quoted call that breaks off must not swallow a real one.
      const bool breaks_off =
          held_.ends_with(tags_.function_open) ||
          (held_.ends_with('\n') &&
           held_.find(tags_.key_close, tags_.parameter_open.size()) == held_.npos);
      const bool ends = (context().is_doubtful && breaks_off) || held_.size() > kMaxKeyBytes;
      return ends ? Status::kEndedBefore : Status::kReading;
    }
    if (held_ == tags_.function_close || held_ == tags_.call_close) {
      write(std::exchange(call().has_begun, true) ? "}" : "{}");
      return Status::kEnded;
    }
    for (; !begins_any(tags_.after_value, held_); held_.erase(0, 1)) {
      if (!call().has_begun && !is_ascii_space(held_.front())) return Status::kEndedBefore;
    }
    return Status::kReading;
  }

  const Json* schema() const {
    const auto tool = context().tools.parameters.find(call().name);
    return tool != context().tools.parameters.end() ? tool->second.get() : nullptr;
  }

  void begin_value() {
    held_.resize(
        std::clamp(held_.rfind(tags_.key_close), tags_.parameter_open.size(), held_.size()));
    const std::string key(trim(std::exchange(held_, {}).substr(tags_.parameter_open.size())));
    unsigned types = schema() ? grammar::property_types(*schema(), key) : grammar::kAnyType;
    if (types == grammar::kAnyType) types = grammar::kString;
    write(fmt::format("{}\"{}\": {}", std::exchange(call().has_begun, true) ? ", " : "{",
                      escape_bytes(key), types == grammar::kString ? "\"" : ""));
    value_ = Value{types};
  }

  Status read_value(char byte) {
    Value& value = *value_;
    if (!std::exchange(value.has_begun, true) && byte == '\n' && tags_.has_newlines) held_.clear();
    if (value.close && (!value.after_close.empty() || !is_ascii_space(byte))) {
      value.after_close += byte;
      if (std::ranges::count(tags_.after_value, value.after_close) > 0) {
        std::string tag = std::move(value.after_close);
        end_value(*value.close);
        held_ = std::move(tag);
        return read_between_parameters();
      }
      if (!begins_any(tags_.after_value, value.after_close)) value.close.reset();
    }

    if (value.opening == 0 && !is_ascii_space(byte)) value.opening = byte;
    value.scanner.read(byte);
    // A mention of an opening would otherwise swallow the real call that follows it.
    if (context().is_doubtful && !context().is_constrained && has_read_opening())
      return Status::kEndedBefore;
    if (has_read(tags_.parameter_open) && !context().is_constrained) ++value.open_tags;
    if (has_read(tags_.parameter_close) && value.open_tags > 0) {
      --value.open_tags;
    } else if (has_read(tags_.parameter_close)) {
      value.close = held_.size() - tags_.parameter_close.size();
      value.after_close.clear();
    }

    value.has_tags |= std::ranges::any_of(tags_.in_value, [&](auto tag) { return has_read(tag); });
    while (!value.has_tags && !begins_any(tags_.in_value, trim_newline(held_))) {
      add_to_value(held_.substr(0, 1));
      held_.erase(0, 1);
    }
    return Status::kReading;
  }

  // Where the format starts a line with it, one within a line is only quoted.
  bool has_read_opening() const {
    const bool starts_line = context().tools.format->opening().find('\n') != std::string::npos;
    return has_read(tags_.function_open) &&
           (!starts_line || held_.ends_with(fmt::format("\n{}", tags_.function_open)));
  }

  static std::string_view trim_newline(std::string_view text) {
    return text.substr(text.starts_with('\n') ? 1 : 0);
  }

  // A list or an object may quote any tag, though never after a raw newline.
  bool has_read(std::string_view tag) const {
    if (!held_.ends_with(tag)) return false;
    const char opening = value_->opening;
    const unsigned type =
        opening == '[' ? grammar::kArray : (opening == '{' ? grammar::kObject : 0U);
    const bool starts_line = held_.size() > tag.size() && *(held_.rbegin() + tag.size()) == '\n';
    return starts_line || (value_->types & type) == 0 || !value_->scanner.in_string();
  }

  // For a value whose tags did not pair up: it mentions one, or the model forgot to close it.
  size_t find_end_of_value() const {
    const std::string_view text = held_;
    const Json* known =
        schema() && schema()->contains("properties") ? &schema()->at("properties") : nullptr;
    for (size_t at = text.find('<'); at != text.npos; at = text.find('<', at + 1)) {
      const std::string_view rest = text.substr(at);
      if (rest.starts_with(tags_.parameter_close)) {
        const std::string_view next = trim(rest.substr(tags_.parameter_close.size()));
        const auto follows = [&](std::string_view tag) { return next.starts_with(tag); };
        if (next.empty() || std::ranges::any_of(tags_.after_value, follows)) return at;
      } else if (known && rest.starts_with(tags_.parameter_open) && at > 0 &&
                 text[at - 1] == '\n') {
        const std::string_view key = rest.substr(tags_.parameter_open.size(), kMaxToolNameBytes);
        if (known->contains(key.substr(0, key.find(tags_.key_close)))) return at;
      }
    }
    return std::min(text.find(tags_.parameter_close), text.find(tags_.function_close));
  }

  void add_to_value(std::string_view text) {
    if (value_->types == grammar::kString) return write(escape_bytes(text));
    value_->text += text;
  }

  void end_value(size_t end) {
    add_to_value(
        held_.substr(0, tags_.has_newlines && end > 0 && held_[end - 1] == '\n' ? end - 1 : end));
    write(value_->types == grammar::kString ? "\"" : as_json(value_->text, value_->types));
    value_.reset();
    held_.clear();
  }

  Tags tags_{*context().tools.format};
  std::string held_;  // A value's text from its first tag on, or what may be the start of a tag.
  std::optional<Value> value_;
};

}  // namespace

std::unique_ptr<NotationReader> read_xml_arguments(const CallContext& context, Call& call) {
  return std::make_unique<XmlArgumentReader>(context, call);
}

}  // namespace isoline::text
