#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "text/grammar/budget.h"
#include "text/grammar/char_set.h"

namespace isoline::grammar {

inline constexpr uint32_t kUnbounded = UINT32_MAX;

// How many times something may occur.
struct Bounds {
  uint32_t least = 0;
  uint32_t most = kUnbounded;
};

// Reads the syntax that regular expressions and grammars have in common.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text), rest_(text) {}

  std::string_view rest() const { return rest_; }
  void skip(size_t bytes) { rest_.remove_prefix(bytes); }
  bool take(std::string_view word);
  void expect(std::string_view word);

  char32_t character();
  // After a backslash: one character, or a class such as \d.
  CharSet escape(Budget& budget);
  // After an opening bracket.
  struct ClassSyntax {
    bool ignores_case;
    bool may_start_with_bracket;  // As in []a] and [^]a].
  };
  CharSet bracketed_class(Budget& budget, ClassSyntax syntax = {});
  // *, +, ?, {n}, {n,}, {,m} or {n,m}, if that comes next.
  std::optional<Bounds> quantifier();

  // Throws an InputError that gives the place.
  [[noreturn]] void reject(std::string_view problem) const;

 private:
  char32_t hexadecimal(size_t digits);
  char32_t braced_hexadecimal();
  char32_t unicode_escape();
  CharSet property(Budget& budget);
  CharSet class_member(Budget& budget);
  bool take_leading_bracket();

  std::string_view text_;
  std::string_view rest_;
};

}  // namespace isoline::grammar
