#include "checkpoint/quant_configs/name_pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "base/error.h"

namespace isoline::checkpoint {
namespace {

constexpr const char* kStepLimit = "(*LIMIT_MATCH=100000)";

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

NamePattern::NamePattern(std::string pattern, Anchor anchor) : pattern_(std::move(pattern)) {
  const std::string limited = kStepLimit + pattern_;
  int error = 0;
  size_t offset = 0;
  code_.reset(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(limited.data()), limited.size(),
                    anchor == Anchor::kStart ? PCRE2_ANCHORED : 0, &error, &offset, nullptr),
      pcre2_code_free);
  if (!code_) fail("the config's pattern '{}' is malformed: {}", pattern_, message_of(error));
}

bool NamePattern::matches(std::string_view name) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(name.data()),
                                 name.size(), 0, 0, match.get(), nullptr);
  if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
    fail("the config's pattern '{}' cannot be tried on {}: {}", pattern_, name, message_of(result));
  }
  return result >= 0;
}

}  // namespace isoline::checkpoint
