#include "text/jinja/lexer.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "base/error.h"
#include "base/strings.h"
#include "text/jinja/python_strings.h"
#include "text/unicode.h"

namespace isoline::text::jinja {
namespace {

using Kind = Token::Kind;
constexpr size_t kNowhere = std::string_view::npos;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_name_part(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      text_until(next_tag(0));
      if (rest_.empty()) break;
      const char type = rest_[1];
      if (type == '#') {
        comment();
      } else if (const size_t length = tag_length(rest_, "raw"); length != 0) {
        raw_block(length);
      } else {
        tag(type == '%');
      }
    }
    emit(Kind::kEnd, "the end of the template");
    return std::move(tokens_);
  }

 private:
  char peek(size_t offset) const { return offset < rest_.size() ? rest_[offset] : '\0'; }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    line_ += std::ranges::count(taken, '\n');
    if (!taken.empty()) at_line_start_ = taken.back() == '\n';
    return taken;
  }

  void skip_space() { take(rest_.size() - strip(rest_, Side::kLeft).size()); }

  void emit(Kind kind, std::string_view text, Value value = None{}) {
    tokens_.push_back({kind, std::string(text), std::move(value), line_});
  }

  size_t next_tag(size_t from) const {
    size_t at = rest_.find('{', from);
    while (at != kNowhere && peek(at + 1) != '{' && peek(at + 1) != '%' && peek(at + 1) != '#') {
      at = rest_.find('{', at + 1);
    }
    return at;
  }

  // The length of a tag such as {%- raw %} at the start of `text`, or zero.
  static size_t tag_length(std::string_view text, std::string_view word) {
    if (!text.starts_with("{%")) return 0;
    const size_t end = text.find("%}");
    const bool matches = end != kNowhere && trim(trim(text.substr(2, end - 2), "+-")) == word;
    return matches ? end + 2 : 0;
  }

  // Emits the text before the tag at `end`, less the white space that the tag removes.
  void text_until(size_t end) {
    const bool began_line = at_line_start_;
    std::string_view text = take(end);
    if (peek(2) == '-') {
      text = strip(text, Side::kRight);
    } else if (!rest_.empty() && peek(1) != '{' && peek(2) != '+') {
      const size_t last_line = text.rfind('\n') + 1;
      if ((last_line != 0 || began_line) && strip(text.substr(last_line), Side::kLeft).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) emit(Kind::kText, text);
  }

  // Takes the rest of a tag, and the white space after it that the tag removes.
  void close(size_t length, bool is_block) {
    const std::string_view tag = take(length);
    const char modifier = tag.size() > 2 ? tag[tag.size() - 3] : '\0';
    if (modifier == '-') {
      skip_space();
    } else if (is_block && modifier != '+' && peek(0) == '\n') {
      take(1);
    }
  }

  void comment() {
    take(peek(2) == '-' || peek(2) == '+' ? 3 : 2);
    const size_t end = rest_.find("#}");
    if (end == kNowhere) fail_at(line_, "a comment is not closed");
    close(end + 2, true);
  }

  void raw_block(size_t opening) {
    close(opening, false);
    size_t end = next_tag(0);
    while (end != kNowhere && tag_length(rest_.substr(end), "endraw") == 0) end = next_tag(end + 1);
    if (end == kNowhere) fail_at(line_, "a raw block is not closed");
    text_until(end);
    close(tag_length(rest_, "endraw"), true);
  }

  void tag(bool is_block) {
    const std::string_view closing = is_block ? "%}" : "}}";
    const size_t first_line = line_;
    emit(Kind::kSymbol, take(2));
    if (peek(0) == '-' || peek(0) == '+') take(1);
    int open_brackets = 0;
    for (skip_space(); !rest_.empty(); skip_space()) {
      const size_t modifier = peek(0) == '-' || (is_block && peek(0) == '+') ? 1 : 0;
      if (open_brackets <= 0 && rest_.substr(modifier).starts_with(closing)) {
        emit(Kind::kSymbol, closing);
        return close(modifier + 2, is_block);
      }
      if (peek(0) == '(' || peek(0) == '[' || peek(0) == '{') ++open_brackets;
      if (peek(0) == ')' || peek(0) == ']' || peek(0) == '}') --open_brackets;
      expression_token();
    }
    fail_at(first_line, fmt::format("a tag is not closed with {}", closing));
  }

  void expression_token() {
    constexpr std::array kPairs{"==", "!=", "<=", ">=", "//", "**"};
    constexpr std::string_view kSingles = "+-*/%~<>=()[]{}.,:|";
    if (peek(0) == '"' || peek(0) == '\'') {
      string_literal();
    } else if (is_digit(peek(0))) {
      number_literal();
    } else if (is_name_part(peek(0))) {
      emit(Kind::kName, take(std::ranges::find_if_not(rest_, is_name_part) - rest_.begin()));
    } else if (std::ranges::count(kPairs, rest_.substr(0, 2)) != 0) {
      emit(Kind::kSymbol, take(2));
    } else if (kSingles.find(peek(0)) != kNowhere) {
      emit(Kind::kSymbol, take(1));
    } else {
      fail_at(line_, fmt::format("unexpected '{}'", take(first_character(rest_).size)));
    }
  }

  void number_literal() {
    const auto digits_end = [&](size_t at) {
      while (is_digit(peek(at)) || (peek(at) == '_' && is_digit(peek(at + 1)))) ++at;
      return at;
    };
    const size_t whole = digits_end(0);
    size_t end = whole;
    if (tokens_.back().text != ".") {  // In messages.0.1, the numbers are indices.
      if (peek(end) == '.' && is_digit(peek(end + 1))) end = digits_end(end + 1);
      const size_t exponent = end + (peek(end + 1) == '-' || peek(end + 1) == '+' ? 2 : 1);
      if ((peek(end) == 'e' || peek(end) == 'E') && is_digit(peek(exponent))) {
        end = digits_end(exponent);
      }
    }
    const std::string text = replace_all(take(end), "_", "");
    const std::optional<int64_t> integer = parse_number<int64_t>(text);
    const std::optional<double> real = end != whole ? parse_number<double>(text) : std::nullopt;
    if (!integer && !real) fail_at(line_, fmt::format("the number {} is out of range", text));
    emit(Kind::kLiteral, text, integer ? Value(*integer) : Value(real.value_or(0)));
  }

  void string_literal() {
    const char mark = take(1)[0];
    std::string text;
    while (peek(0) != mark) {
      if (rest_.empty()) fail_at(line_, "a string is not closed");
      text += peek(0) == '\\' ? escape_sequence() : take(1);
    }
    take(1);
    emit(Kind::kLiteral, "a string", std::move(text));
  }

  std::string escape_sequence() {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    take(1);
    if (rest_.empty()) fail_at(line_, "a string is not closed");
    if (const size_t index = kLetters.find(peek(0)); index != kNowhere) {
      take(1);
      return {kMeanings[index]};
    }
    if (peek(0) == '\n') return std::string(take(1).substr(1));
    if (const size_t index = std::string_view("xuU").find(peek(0)); index != kNowhere) {
      take(1);
      return code_point(size_t{2} << index, 16);
    }
    const size_t octal_digits =
        std::min(rest_.substr(0, 3).find_first_not_of("01234567"), size_t{3});
    return octal_digits != 0 ? code_point(octal_digits, 8) : "\\";
  }

  std::string code_point(size_t digits, int base) {
    const std::string_view text = take(digits);
    uint32_t code = 0;
    const char* end = std::from_chars(text.begin(), text.end(), code, base).ptr;
    if (end != text.begin() + digits || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
      fail_at(line_, fmt::format("'{}' is not the code of a character", text));
    }
    return to_utf8(code);
  }

  std::string_view rest_;
  size_t line_ = 1;
  bool at_line_start_ = true;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  if (!is_valid_utf8(source)) reject("the chat template is not valid UTF-8");
  std::string text = replace_all(replace_all(source, "\r\n", "\n"), "\r", "\n");
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).run();
}

void fail_at(size_t line, std::string_view problem) {
  reject("chat template, line {}: {}", line, problem);
}

}  // namespace isoline::text::jinja
