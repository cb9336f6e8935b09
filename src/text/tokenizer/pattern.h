#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "base/json_fields.h"

struct pcre2_real_code_8;

namespace isoline::text {

// A regular expression as tokenizer.json writes them. Safe to share between threads.
class Pattern {
 public:
  static Pattern regex(std::string_view expression);
  static Pattern literal(std::string_view text);
  // From {"String": ...} or {"Regex": ...}.
  static Pattern read(const JsonFields& fields);

  // Cuts valid UTF-8 into matches and the stretches between them, and visits each in order. Only
  // a match can be empty.
  void cut(std::string_view text,
           const std::function<void(std::string_view piece, bool matched)>& visit) const;

 private:
  Pattern(std::string_view expression, uint32_t options);

  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace isoline::text
