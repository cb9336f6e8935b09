#include <fmt/format.h>

#include <charconv>
#include <map>
#include <optional>

#include "base/json.h"
#include "base/strings.h"
#include "text/tools/call_reader.h"
#include "text/unicode.h"

namespace isoline::text {
namespace {

// Takes what follows a backslash, and returns it as a JSON string holds it.
std::string take_python_escape(std::string_view& rest) {
  const char letter = rest.empty() ? '\\' : rest.front();
  const size_t digits = letter == 'x' ? 2 : (letter == 'u' ? 4 : (letter == 'U' ? 8 : 0));
  uint32_t code = 0;
  if (digits > 0 && rest.size() > digits &&
      std::from_chars(&rest[1], &rest[digits] + 1, code, 16).ptr == &rest[digits] + 1 &&
      code <= 0x10FFFF) {
    rest.remove_prefix(digits + 1);
    return code < 0x10000 ? fmt::format("\\u{:04x}", code) : to_utf8(code);
  }
  if (letter >= '0' && letter <= '7') {
    const std::string_view octal = rest.substr(0, 3);
    rest.remove_prefix(std::from_chars(octal.begin(), octal.end(), code, 8).ptr - octal.begin());
    return fmt::format("\\u{:04x}", code);
  }
  static const std::map<char, std::string> kEscapes{
      {'n', "\\n"},   {'r', "\\r"}, {'t', "\\t"}, {'b', "\\b"},     {'f', "\\f"},    {'"', "\\\""},
      {'\\', "\\\\"}, {'\'', "'"},  {'\n', ""},   {'a', "\\u0007"}, {'v', "\\u000b"}};
  const auto known = kEscapes.find(letter);
  if (rest.empty() || known == kEscapes.end()) return "\\\\";  // Python keeps the backslash.
  rest.remove_prefix(1);
  return known->second;
}

// `rest` starts with a quote.
std::string take_python_string(std::string_view& rest, bool is_raw) {
  const std::string triple(3, rest.front());
  const std::string quote = triple.substr(0, rest.starts_with(triple) ? 3 : 1);
  rest.remove_prefix(quote.size());
  std::string json = "\"";
  while (!rest.empty() && !rest.starts_with(quote)) {
    const char byte = rest.front();
    rest.remove_prefix(1);
    if (byte == '\\' && is_raw) {
      json += "\\\\";
      if (rest.substr(0, 1).find_first_of("\\\"'") == 0) json += take_python_escape(rest);
    } else if (byte == '\\') {
      json += take_python_escape(rest);
    } else if (byte == '"' || static_cast<uint8_t>(byte) < 0x20) {
      json += fmt::format("\\u{:04x}", int{byte});
    } else {
      json += byte;
    }
  }
  if (rest.empty()) return json;
  rest.remove_prefix(quote.size());
  return json + '"';
}

// Python also has such as +1, 1_000, .5 and 1.
std::string as_json_number(std::string_view word) {
  std::string number = replace_all(word.substr(word.starts_with('+') ? 1 : 0), "_", "");
  const size_t point = number.find('.');
  if (point == number.npos) return number;
  if (number.find_first_of("0123456789", point) != point + 1) number.insert(point + 1, "0");
  if (number.find_first_not_of('-') == point) number.insert(point, "0");
  return number;
}

// None for what is no literal, such as 2 + 3.
std::optional<std::string> python_to_json(std::string_view literal) {
  static const std::map<std::string_view, std::string_view> kWords{
      {"True", "true"}, {"False", "false"}, {"None", "null"}, {"(", "["}, {")", "]"}};
  std::string json;
  // For each open bracket: its place in `json`, while it may be parentheses around one value.
  std::vector<std::optional<size_t>> open;
  for (std::string_view rest = literal; !rest.empty();) {
    const bool is_raw =
        (rest.front() == 'r' || rest.front() == 'R') && rest.substr(1, 1).find_first_of("\"'") == 0;
    if (is_raw || rest.front() == '"' || rest.front() == '\'') {
      rest.remove_prefix(is_raw ? 1 : 0);
      const std::string text = take_python_string(rest, is_raw);
      // Strings side by side are one.
      const size_t last = json.find_last_not_of(kAsciiSpace);
      last != json.npos&& json[last] == '"' ? json.replace(last, json.npos, text, 1) : json += text;
      continue;
    }
    const size_t size = std::max<size_t>(rest.find_first_of("\"'()[]{},: \t\r\n"), 1);
    std::string_view word = rest.substr(0, size);
    rest.remove_prefix(word.size());
    if (word == "(") open.emplace_back(json.size());
    if (word == "[" || word == "{") open.emplace_back();
    if (word == "," && !open.empty()) open.back().reset();
    if ((word == ")" || word == "]" || word == "}") && !open.empty()) {
      const std::optional<size_t> start = open.back();
      open.pop_back();
      if (word == ")" && start && json.find_last_not_of(kAsciiSpace) != *start) {
        json.erase(*start, 1);
        continue;
      }
    }
    if (kWords.contains(word)) word = kWords.at(word);
    const size_t last = word == "]" || word == "}" ? json.find_last_not_of(kAsciiSpace) : json.npos;
    if (last != json.npos && json[last] == ',') json.resize(last);
    const bool is_number = word.find_first_not_of("0123456789+-._eE") == word.npos && word != ".";
    json += is_number ? as_json_number(word) : std::string(word);
  }
  const bool is_json = !json.starts_with("\xEF\xBB\xBF") && Json::accept(json);
  return is_json ? std::optional(json) : std::nullopt;
}

// Finds where a Python expression ends.
class PythonScanner {
 public:
  bool is_closed() const { return depth_ == 0 && !in_string(); }

  void read(char byte) {
    if (opening_ && byte == quote_ && quotes_ < 3) {
      ++quotes_;
    } else if (in_string()) {
      opening_ = false;
      closers_ = !escaped_ && byte == quote_ ? closers_ + 1 : 0;
      escaped_ = !escaped_ && byte == '\\';
      if (closers_ == quotes_) quotes_ = closers_ = 0;
    } else {
      opening_ = byte == '"' || byte == '\'';
      quote_ = byte;
      quotes_ = opening_ ? 1 : 0;
      if (byte == '(' || byte == '[' || byte == '{') ++depth_;
      if ((byte == ')' || byte == ']' || byte == '}') && depth_ > 0) --depth_;
    }
  }

 private:
  bool in_string() const { return quotes_ % 2 == 1; }  // Two quotes are an empty string.

  size_t depth_ = 0;
  char quote_ = 0;
  size_t quotes_ = 0;
  size_t closers_ = 0;
  bool opening_ = false;
  bool escaped_ = false;
};

// key=value, ... up to the closing parenthesis. Each argument is passed on once it is whole.
class PythonArgumentReader final : public NotationReader {
 public:
  using NotationReader::NotationReader;

  Status read(char byte) override {
    if (!scanner_) return read_key(byte);
    if (!scanner_->is_closed() || (byte != ',' && byte != ')')) {
      held_ += byte;
      scanner_->read(byte);
      return Status::kReading;
    }
    const std::optional<std::string> value = python_to_json(trim(held_));
    if (!value && context().is_doubtful) return Status::kEndedBefore;
    write(value ? *value : to_text(trim(held_)));
    held_.clear();
    scanner_.reset();
    return byte == ')' ? read_key(byte) : Status::kReading;
  }

  std::string finish(bool /*is_whole*/) override {
    if (scanner_) write(held_);
    return {};
  }

 private:
  Status read_key(char byte) {
    const std::string key(trim(held_));
    if (byte == ')' && key.empty()) {
      write(std::exchange(call().has_begun, true) ? "}" : "{}");
      return Status::kEnded;
    }
    if (byte == '=' && !key.empty()) {
      write(std::exchange(call().has_begun, true) ? ", " : "{");
      write(to_text(key) + ": ");
      held_.clear();
      scanner_.emplace();
      return Status::kReading;
    }
    if (!is_ascii_space(byte) || !held_.empty()) held_ += byte;
    const bool is_key = grammar::kNotInKeywords.find(byte) == std::string_view::npos &&
                        held_.size() <= grammar::kMaxKeywordBytes;
    return is_key ? Status::kReading : Status::kEndedBefore;
  }

  std::string held_;
  std::optional<PythonScanner> scanner_;  // Within a value.
};

}  // namespace

std::unique_ptr<NotationReader> read_python_arguments(const CallContext& context, Call& call) {
  return std::make_unique<PythonArgumentReader>(context, call);
}

}  // namespace isoline::text
