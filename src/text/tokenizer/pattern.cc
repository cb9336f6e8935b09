#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "base/error.h"
#include "text/unicode_tables.h"

namespace isoline::text {
namespace {

constexpr size_t kMaxStackBytes = size_t{256} << 20U;

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

[[noreturn]] void refuse(std::string_view expression, std::string_view part) {
  fail("tokenizer.json: '{}' in the pattern '{}' is not supported", part, expression);
}

// An escape sequence, a count with its + or ?, a group's options, "&&", or one byte.
std::string_view first_item(std::string_view rest, bool in_brackets) {
  const auto is_at = [&](size_t at, std::string_view any) {
    return at < rest.size() && any.find(rest[at]) != std::string_view::npos;
  };
  if (rest.starts_with('\\') && is_at(1, "pPxo") && is_at(2, "{")) {
    const size_t closing = rest.find('}');
    if (closing != std::string_view::npos) return rest.substr(0, closing + 1);
  }
  if (rest.starts_with("\\x") && is_at(2, "89abcdefABCDEF")) return rest.substr(0, 3);
  if (!in_brackets && rest.starts_with('{')) {
    const size_t end = rest.find_first_not_of("0123456789,", 1);
    if (end > 1 && is_at(end, "}")) return rest.substr(0, end + (is_at(end + 1, "+?") ? 2 : 1));
  }
  if (!in_brackets && rest.starts_with("(?")) {
    const size_t end = rest.find_first_not_of("imx-", 2);
    if (is_at(end, ":)")) return rest.substr(0, end + 1);
  }
  return rest.substr(0, rest.starts_with('\\') || rest.starts_with("&&") ? 2 : 1);
}

// To Oniguruma, {,n} is a count, and a + after any count, or a ? after {n}, repeats it again. Its
// option m lets a dot match a newline, options after the start begin a group, and \x80 is a byte.
bool is_read_differently(std::string_view item, bool is_first) {
  constexpr std::string_view kOtherEscapes = "bBChHpPQvVwW";
  const auto has = [&](char wanted) { return item.find(wanted) != std::string_view::npos; };
  if (item.starts_with('{')) return item.starts_with("{,") || has('+') || (has('?') && !has(','));
  if (item.starts_with("(?")) return has('m') || (has(')') && !is_first);
  if (item.size() == 2) return kOtherEscapes.find(item[1]) != std::string_view::npos;
  return item.starts_with('\\') && (item.size() == 3 || has('^'));
}

// By its bare name, PCRE2 gives a script the characters that it shares too, such as punctuation.
std::string name_in_pcre2(std::string_view property) {
  const std::string trial = fmt::format("\\p{{sc:{}}}", property);
  int error = 0;
  size_t offset = 0;
  const std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> script(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(trial.data()), trial.size(), PCRE2_UTF, &error,
                    &offset, nullptr),
      pcre2_code_free);
  return fmt::format("{}{}", script ? "sc:" : "", property);
}

// The Unicode property that an item stands for or negates, if any. Oniguruma's \s leaves out
// U+180E, where PCRE2's takes it in.
std::string_view property_of(std::string_view item) {
  if (item == "\\s" || item == "\\S") return "White_Space";
  if (item == "\\d" || item == "\\D") return "Nd";
  const bool is_named = item.starts_with("\\p{") || item.starts_with("\\P{");
  return is_named ? item.substr(3, item.size() - 4) : "";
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
  std::string result;
  bool in_brackets = false;
  for (std::string_view rest = expression; !rest.empty();) {
    std::string_view item = first_item(rest, in_brackets);
    rest.remove_prefix(item.size());
    // As in tiktoken's pattern for digits. Runs of one or more characters, repeated, are any run.
    if (item.starts_with("{1,") && item.ends_with('+') && !result.ends_with(')')) item = "+";
    if (is_read_differently(item, result.empty()) ||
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
      result += fmt::format("\\{}{{{}}}", negated ? 'P' : 'p', name_in_pcre2(property));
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
  std::unique_ptr<pcre2_jit_stack, void (*)(pcre2_jit_stack*)> stack(nullptr, pcre2_jit_stack_free);

  size_t done = 0;
  // An empty match does not count where the last match ended.
  for (uint32_t options = 0; done < text.size(); options = PCRE2_NOTEMPTY_ATSTART) {
    const auto find = [&] {
      return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), done,
                         PCRE2_NO_UTF_CHECK | options, match.get(), context.get());
    };
    int result = find();
    // The default stack holds only about a thousand repeats of a group.
    if (result == PCRE2_ERROR_JIT_STACKLIMIT && !stack) {
      stack.reset(pcre2_jit_stack_create(1, kMaxStackBytes, nullptr));
      pcre2_jit_stack_assign(context.get(), nullptr, stack.get());
      result = find();
    }
    if (result == PCRE2_ERROR_NOMATCH) return visit(text.substr(done), false);
    if (result < 0) reject("the tokenizer cannot split this text: {}", message_of(result));
    const size_t* span = pcre2_get_ovector_pointer(match.get());
    if (span[0] > done) visit(text.substr(done, span[0] - done), false);
    visit(text.substr(span[0], span[1] - span[0]), true);
    done = span[1];
  }
}

}  // namespace isoline::text
