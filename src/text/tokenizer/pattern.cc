#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "base/error.h"

namespace isoline::text {
namespace {

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// The patterns are written for Oniguruma, whose \s leaves out U+180E where PCRE2's takes it in.
std::string translate(std::string_view expression) {
  std::string result;
  for (size_t i = 0; i < expression.size(); ++i) {
    const std::string_view item = expression.substr(i, expression[i] == '\\' ? 2 : 1);
    if (item == "\\s") {
      result += "\\p{White_Space}";
    } else if (item == "\\S") {
      result += "\\P{White_Space}";
    } else {
      result += item;
    }
    i += item.size() - 1;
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
  while (done < text.size()) {
    const int result =
        pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), done,
                    PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), context.get());
    if (result == PCRE2_ERROR_NOMATCH) return visit(text.substr(done), false);
    if (result < 0) reject("the tokenizer cannot split this text: {}", message_of(result));
    const size_t* span = pcre2_get_ovector_pointer(match.get());
    if (span[0] > done) visit(text.substr(done, span[0] - done), false);
    visit(text.substr(span[0], span[1] - span[0]), true);
    done = span[1];
  }
}

}  // namespace isoline::text
