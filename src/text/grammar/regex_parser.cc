#include "text/grammar/regex_parser.h"

#include <fmt/core.h>

#include <utility>

#include "base/strings.h"
#include "text/grammar/char_classes.h"

namespace isoline::grammar {
namespace {

class RegexParser {
  using enum Expression::Kind;

 public:
  RegexParser(std::string_view pattern, Budget& budget) : input_(pattern), budget_(budget) {}

  Expression run() {
    Expression whole = choice(0);
    if (!input_.rest().empty()) input_.reject("has a ')' that closes nothing");
    return whole;
  }

 private:
  // They hold to the end of their group.
  struct Flags {
    bool ignores_case = false;
    bool dot_is_all = false;
    bool multiline = false;
    bool verbose = false;
    bool in_lookbehind = false;
  };

  // Up to a closing parenthesis or the end.
  Expression choice(size_t depth) {
    if (depth > kMaxNesting) input_.reject(fmt::format("nests over {} groups", kMaxNesting));
    Expression result{kChoice};
    do {
      result.parts.push_back(sequence(depth));
    } while (input_.take("|"));
    return result;
  }

  Expression sequence(size_t depth) {
    constexpr size_t kStepsPerAtom = 16;
    budget_.spend(kStepsPerAtom);
    Expression result{kSequence};
    for (skip_comments();
         input_.rest().substr(0, 1).find_first_of("|)") != 0 && !input_.rest().empty();
         skip_comments()) {
      budget_.spend(kStepsPerAtom);
      result.parts.push_back(atom(depth));
      skip_comments();
      if (const std::optional<Bounds> bounds = input_.quantifier()) {
        input_.take("?");  // Laziness does not change which texts match.
        Expression repeat{.kind = kRepeat, .bounds = *bounds};
        repeat.parts.push_back(std::move(result.parts.back()));
        result.parts.back() = std::move(repeat);
      }
    }
    return result;
  }

  void skip_comments() {
    while (flags_.verbose && !input_.rest().empty()) {
      const std::string_view rest = input_.rest();
      if (rest.front() != '#' && !is_ascii_space(rest.front())) return;
      input_.skip(rest.front() == '#' ? std::min(rest.find('\n'), rest.size()) : 1);
    }
  }

  Expression atom(size_t depth) {
    const Expression newline{kCharacter, CharSet::of("\n")};
    if (input_.quantifier()) input_.reject("has nothing to repeat");
    if (input_.take("(")) return group(depth + 1);
    if (flags_.multiline && input_.take("^"))
      return {kChoice, {}, {{kStart}, look(kLookbehind, newline)}};
    if (flags_.multiline && input_.take("$"))
      return {kChoice, {}, {{kEnd}, look(kLookahead, newline)}};
    if (input_.take("^") || input_.take("\\A")) return {kStart};
    if (input_.take("$") || input_.take("\\Z") || input_.take("\\z")) return look(kEnd, {});
    if (input_.take("\\b")) return word_boundary(true);
    if (input_.take("\\B")) return word_boundary(false);
    if (input_.take("[")) {
      return {kCharacter, input_.bracketed_class(budget_, {.ignores_case = flags_.ignores_case,
                                                           .may_start_with_bracket = true})};
    }
    if (input_.take(".")) {
      const CharSet line_ends{{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
      return {kCharacter, flags_.dot_is_all ? CharSet::all() : ~line_ends};
    }
    CharSet set;
    if (input_.take("\\")) {
      set = input_.escape(budget_);
    } else {
      const char32_t code = input_.character();
      set = {{code, code}};
    }
    return {kCharacter, flags_.ignores_case ? with_both_cases(set, budget_) : set};
  }

  Expression look(Expression::Kind kind, Expression inside, bool is_negated = false) const {
    if (flags_.in_lookbehind) input_.reject("has a lookaround, a \\b or a $ inside a lookbehind");
    Expression result{.kind = kind, .is_negated = is_negated};
    result.parts.push_back(std::move(inside));
    return result;
  }

  Expression word_boundary(bool wanted) const {
    budget_.spend(128);
    const Expression word{kCharacter, *escaped_class('w')};
    Expression result{kChoice};
    for (const bool after_word : {false, true}) {
      result.parts.push_back(
          {kSequence,
           {},
           {look(kLookbehind, word, !after_word), look(kLookahead, word, after_word == wanted)}});
    }
    return result;
  }

  Expression group(size_t depth) {
    const Flags outer = flags_;
    const auto inside = [&] {
      Expression result = choice(depth);
      input_.expect(")");
      flags_ = outer;
      return result;
    };
    for (const std::string_view opening : {"?=", "?!", "?<=", "?<!"}) {
      if (!input_.take(opening)) continue;
      const bool is_behind = opening[1] == '<';
      flags_.in_lookbehind = flags_.in_lookbehind || is_behind;
      return look(is_behind ? kLookbehind : kLookahead, inside(), opening.back() == '!');
    }
    if (input_.take("?P<") || input_.take("?<")) {
      while (!input_.take(">")) input_.character();
    } else if (input_.take("?") && !read_flags()) {
      return {kSequence};
    }
    return inside();
  }

  // Returns whether they have a group of their own.
  bool read_flags() {
    for (bool on = true;;) {
      switch (input_.character()) {
        case ':': return true;
        case ')': return false;
        case '-': on = false; break;
        case 'i': flags_.ignores_case = on; break;
        case 's': flags_.dot_is_all = on; break;
        case 'm': flags_.multiline = on; break;
        case 'x': flags_.verbose = on; break;
        case 'a':
        case 'u': break;
        default: input_.reject("uses a flag or a kind of group that is not supported");
      }
    }
  }

  Scanner input_;
  Budget& budget_;
  Flags flags_;
};

}  // namespace

Expression parse_regex(std::string_view pattern, Budget& budget) {
  budget.spend(pattern.size());
  return RegexParser(pattern, budget).run();
}

}  // namespace isoline::grammar
