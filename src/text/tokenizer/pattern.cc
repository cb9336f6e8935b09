#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "base/error.h"
#include "text/unicode_tables.h"

namespace isoline::text {
namespace {

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

[[noreturn]] void refuse(std::string_view expression, std::string_view part) {
  fail("tokenizer.json: '{}' in the pattern '{}' is not supported", part, expression);
}

// An escape sequence, "&&", or one byte.
std::string_view first_item(std::string_view rest) {
  if (rest.starts_with("\\p{") || rest.starts_with("\\P{")) {
    const size_t closing = rest.find('}');
    if (closing != std::string_view::npos) return rest.substr(0, closing + 1);
  }
  return rest.substr(0, rest.starts_with('\\') || rest.starts_with("&&") ? 2 : 1);
}

// The Unicode property that an item stands for or negates, if any. Oniguruma's \s leaves out
// U+180E, where PCRE2's takes it in.
std::string_view property_of(std::string_view item) {
  if (item == "\\s" || item == "\\S") return "White_Space";
  if (item == "\\d" || item == "\\D") return "Nd";
  return item.size() > 4 ? item.substr(3, item.size() - 4) : "";
}

// What PCRE2 may not know to have the property, written for use in brackets.
std::string recent_members(std::string_view property) {
  std::string members;
  for (const CodeRange& range : kRecentCharacters) {
    if (!range.category.starts_with(property)) continue;
    members += fmt::format("\\x{{{:X}}}-\\x{{{:X}}}", uint32_t{range.first}, uint32_t{range.last});
  }
  return members;
}

// The patterns are written for Oniguruma. What PCRE2 would read differently is refused.
std::string translate(std::string_view expression) {
  constexpr std::string_view kOtherEscapes = "bBhHvVwW";
  std::string result;
  bool in_brackets = false;
  for (std::string_view rest = expression; !rest.empty();) {
    const std::string_view item = first_item(rest);
    rest.remove_prefix(item.size());
    if ((item.size() == 2 && kOtherEscapes.find(item[1]) != std::string_view::npos) ||
        (in_brackets && (item == "[" || item == "&&"))) {
      refuse(expression, item);
    }
    if (item == "[" || item == "]") in_brackets = item == "[";

    const std::string_view property = property_of(item);
    if (property.empty()) {
      result += item;
      continue;
    }
    const bool negated = item[1] < 'a';
    const std::string recent = recent_members(property);
    if (recent.empty()) {
      result += fmt::format("\\{}{{{}}}", negated ? 'P' : 'p', property);
    } else if (!in_brackets) {
      result += fmt::format("[{}\\p{{{}}}{}]", negated ? "^" : "", property, recent);
    } else if (!negated) {
      result += fmt::format("{}\\p{{{}}}", recent, property);
    } else {
      refuse(expression, item);
    }
  }
  return result;
}

}  // namespace

Pattern Pattern::regex(std::string_view expression) {
  return {translate(expression), PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE};
}

Pattern Pattern::literal(std::string_view text) { return {text, PCRE2_UTF | PCRE2_LITERAL}; }

Pattern Pattern::read(const JsonFields& fields) {
  const auto text = fields.get<std::string>("String");
  return text ? literal(*text) : regex(fields.require<std::string>("Regex"));
}

Pattern::Pattern(std::string_view expression, uint32_t options) {
  int error = 0;
  size_t offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.data()), expression.size(),
                            options, &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) fail("tokenizer.json: cannot compile '{}': {}", expression, message_of(error));
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // Where it fails, the interpreter runs.
}

void Pattern::cut(std::string_view text,
                  const std::function<void(std::string_view, bool)>& visit) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> context(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  // The default would refuse a run of ten million spaces, which takes only linear time.
  pcre2_set_match_limit(context.get(), 1'000'000'000);

  size_t done = 0;
  // An empty match does not count where the last match ended.
  for (uint32_t options = 0; done < text.size(); options = PCRE2_NOTEMPTY_ATSTART) {
    const int result =
        pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), done,
                    PCRE2_NO_UTF_CHECK | options, match.get(), context.get());
    if (result == PCRE2_ERROR_NOMATCH) return visit(text.substr(done), false);
    if (result < 0) reject("the tokenizer cannot split this text: {}", message_of(result));
    const size_t* span = pcre2_get_ovector_pointer(match.get());
    if (span[0] > done) visit(text.substr(done, span[0] - done), false);
    visit(text.substr(span[0], span[1] - span[0]), true);
    done = span[1];
  }
}

}  // namespace isoline::text
