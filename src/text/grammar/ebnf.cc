#include "text/grammar/ebnf.h"

#include <algorithm>
#include <cctype>

#include "base/strings.h"
#include "text/grammar/regex.h"
#include "text/unicode.h"

namespace isoline::grammar {
namespace {

// What Lark's `%import common.NAME` gives.
std::optional<std::string_view> common_terminal(std::string_view name) {
  static const std::map<std::string_view, std::string_view> kTerminals{
      {"DIGIT", R"(\d)"},
      {"INT", R"(\d+)"},
      {"SIGNED_INT", R"([+-]?\d+)"},
      {"NUMBER", R"((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?)"},
      {"SIGNED_NUMBER", R"([+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?)"},
      {"LETTER", "[A-Za-z]"},
      {"WORD", "[A-Za-z]+"},
      {"CNAME", R"([A-Za-z_]\w*)"},
      {"ESCAPED_STRING", R"("([^"\\\n]|\\.)*")"},
      {"WS", R"([ \t\f\r\n]+)"},
      {"WS_INLINE", R"([ \t]+)"},
      {"CR", R"(\r)"},
      {"LF", R"(\n)"},
      {"NEWLINE", R"((\r?\n)+)"},
  };
  const auto found = kTerminals.find(name);
  return found != kTerminals.end() ? std::optional(found->second) : std::nullopt;
}

class EbnfParser {
 public:
  EbnfParser(Builder& builder, std::string_view source) : builder_(builder), input_(source) {}

  RuleId run() {
    skip_space();
    Scanner start = input_;
    name();
    skip_space();
    lark_ = !input_.take("::=");
    input_ = start;

    for (; !input_.rest().empty(); skip_space()) {
      if (input_.take("%")) {
        directive();
      } else if (const std::optional<std::string> defined = heading()) {
        define(*defined, choice(0));
      } else {
        input_.reject("needs a rule here, such as root ::= \"yes\" | \"no\"");
      }
    }
    const bool has_start = lark_ && (rules_.contains("start") || !rules_.contains("root"));
    const RuleId root = reference(has_start ? "start" : "root");
    for (const auto& [rule_name, rule] : rules_) {
      if (!rule.defined) reject("does not define the rule '{:.100}'", rule_name);
    }
    return root;
  }

 private:
  struct Named {
    RuleId id;
    bool defined = false;
  };

  bool next_is_one_of(std::string_view characters) const {
    return input_.rest().substr(0, 1).find_first_of(characters) == 0;
  }

  void skip_space() {
    while (true) {
      const std::string_view rest = input_.rest();
      const bool comment = rest.starts_with('#') || rest.starts_with("//");
      const size_t end = comment ? rest.find('\n') : rest.find_first_not_of(kAsciiSpace);
      if (end == 0 || rest.empty()) return;
      input_.skip(std::min(end, rest.size()));
    }
  }

  std::string name() {
    const std::string_view rest = input_.rest();
    const auto* end = std::ranges::find_if_not(
        rest, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-'; });
    input_.skip(end - rest.begin());
    return {rest.begin(), end};
  }

  // Takes the start of a definition, if that comes next.
  std::optional<std::string> heading() {
    const Scanner before = input_;
    if (lark_ && !input_.take("?")) input_.take("!");
    std::string defined = name();
    skip_space();
    if (!defined.empty() && input_.take(lark_ ? ":" : "::=")) return defined;
    input_ = before;
    return std::nullopt;
  }

  void directive() {
    const std::string word = name();
    skip_space();
    if (word != "import" || !input_.take("common.")) {
      input_.reject(fmt::format("uses %{:.100}, which is not supported", word));
    }
    const std::string imported = name();
    const std::optional<std::string_view> pattern = common_terminal(imported);
    if (!pattern) input_.reject(fmt::format("imports {:.100}, which is not supported", imported));
    define(imported, regex(*pattern));
  }

  RuleId reference(const std::string& rule_name) {
    const auto known = rules_.find(rule_name);
    if (known != rules_.end()) return known->second.id;
    return rules_.emplace(rule_name, Named{builder_.add_rule()}).first->second.id;
  }

  void define(const std::string& rule_name, RuleId body) {
    builder_.add_branch(reference(rule_name), body);
    if (std::exchange(rules_.at(rule_name).defined, true)) {
      input_.reject(fmt::format("defines '{:.100}' twice", rule_name));
    }
  }

  RuleId choice(size_t depth) {
    if (depth > kMaxNesting) input_.reject(fmt::format("nests over {} groups", kMaxNesting));
    std::vector<RuleId> branches;
    do {
      branches.push_back(sequence(depth));
    } while (input_.take("|"));
    return builder_.choice(branches);
  }

  bool sequence_ends() {
    skip_space();
    const Scanner before = input_;
    const bool ends = input_.rest().empty() || next_is_one_of("|)]%") || heading();
    input_ = before;
    return ends;
  }

  RuleId sequence(size_t depth) {
    std::vector<RuleId> parts;
    while (!sequence_ends()) {
      builder_.budget().spend(1);
      if (lark_ && input_.take("->")) {  // It only names a node of Lark's tree.
        skip_space();
        name();
      } else if (const auto bounds = parts.empty() ? std::nullopt : input_.quantifier()) {
        parts.back() = builder_.repeat(parts.back(), *bounds);
      } else {
        parts.push_back(atom(depth));
      }
    }
    return builder_.sequence(parts);
  }

  RuleId atom(size_t depth) {
    if (input_.take("(")) return group(depth, ")");
    if (input_.take("[")) {
      return lark_ ? builder_.optional(group(depth, "]"))
                   : builder_.character(input_.bracketed_class(builder_.budget()));
    }
    if (input_.take("\"")) return quoted("\"");
    if (input_.take("'")) return quoted("'");
    if (lark_ && input_.take("/")) return slashed();
    if (!lark_ && input_.take(".")) return builder_.character(CharSet::all());
    const std::string called = name();
    if (called.empty()) input_.reject("has a character that means nothing here");
    return reference(called);
  }

  RuleId group(size_t depth, std::string_view closing) {
    const RuleId inside = choice(depth + 1);
    input_.expect(closing);
    return inside;
  }

  RuleId quoted(std::string_view quote) {
    std::string text;
    while (!input_.take(quote)) {
      if (!input_.take("\\")) {
        text += text::to_utf8(input_.character());
        continue;
      }
      // Lark, like Python, keeps a backslash that escapes nothing.
      if (lark_ && next_is_one_of(" !#$%&()*+,-./:;<=>?@[]^_`{|}~")) text += '\\';
      const CharSet escaped = input_.escape(builder_.budget());
      if (!escaped.is_one_character()) input_.reject("has a class inside a string");
      const char32_t code = escaped.ranges()[0].first;
      if (code >= 0xD800 && code <= 0xDFFF) input_.reject("has half of a surrogate pair");
      text += text::to_utf8(code);
    }
    refuse_flags();
    return builder_.literal(text);
  }

  RuleId slashed() {
    const std::string_view start = input_.rest();
    while (!input_.take("/")) {
      input_.take("\\");
      input_.character();
    }
    refuse_flags();
    return regex(start.substr(0, start.size() - input_.rest().size() - 1));
  }

  void refuse_flags() {
    if (lark_ && next_is_one_of("imsux")) {
      input_.reject("uses a flag, which is not supported");
    }
  }

  RuleId regex(std::string_view pattern) {
    return builder_.text(compile_regex(pattern, Match::kWhole, builder_.budget()));
  }

  Builder& builder_;
  Scanner input_;
  bool lark_ = false;
  std::map<std::string, Named> rules_;
};

}  // namespace

RuleId add_ebnf(Builder& builder, std::string_view source) {
  builder.budget().spend(source.size());
  return EbnfParser(builder, source).run();
}

}  // namespace isoline::grammar
