#pragma once

#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace isoline::checkpoint {

// A regular expression that a config uses to pick modules.
class NamePattern {
 public:
  enum class Anchor : uint8_t { kStart, kNone };  // Python's re.match, or its re.search.

  // Both fail with the pattern in the message: if it is malformed, or takes too long to match.
  NamePattern(std::string pattern, Anchor anchor);
  bool matches(std::string_view name) const;

 private:
  std::string pattern_;
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace isoline::checkpoint
