#include "text/grammar/regex.h"

#include <algorithm>

#include "text/grammar/scanner.h"
#include "text/unicode.h"

namespace isoline::grammar {
namespace {

struct Expression {
  enum class Kind : uint8_t { kCharacter, kStart, kEnd, kSequence, kChoice, kRepeat };

  Kind kind;
  CharSet characters;
  std::vector<Expression> parts;
  Bounds bounds;
};
using enum Expression::Kind;

class RegexParser {
 public:
  RegexParser(Scanner& input, Budget& budget) : input_(input), budget_(budget) {}

  // Up to a closing parenthesis or the end.
  Expression choice(size_t depth) {
    if (depth > kMaxNesting) input_.reject(fmt::format("nests over {} groups", kMaxNesting));
    Expression result{kChoice};
    do {
      result.parts.push_back(sequence(depth));
    } while (input_.take("|"));
    return result;
  }

 private:
  Expression sequence(size_t depth) {
    constexpr size_t kStepsPerAtom = 16;
    budget_.spend(kStepsPerAtom);
    Expression result{kSequence};
    while (!input_.rest().empty() && input_.rest()[0] != '|' && input_.rest()[0] != ')') {
      budget_.spend(kStepsPerAtom);
      result.parts.push_back(atom(depth));
      if (const std::optional<Bounds> bounds = input_.quantifier()) {
        input_.take("?");  // Laziness does not change which texts match.
        Expression repeat{.kind = kRepeat, .bounds = *bounds};
        repeat.parts.push_back(std::move(result.parts.back()));
        result.parts.back() = std::move(repeat);
      }
    }
    return result;
  }

  Expression atom(size_t depth) {
    if (input_.quantifier()) input_.reject("has nothing to repeat");
    if (input_.take("(")) return group(depth + 1);
    if (input_.take("^") || input_.take("\\A")) return {kStart};
    if (input_.take("$") || input_.take("\\Z") || input_.take("\\z")) return {kEnd};
    if (input_.take("[")) return {kCharacter, input_.bracketed_class(budget_)};
    if (input_.take("\\")) return {kCharacter, input_.escape()};
    if (input_.take("."))
      return {kCharacter, ~CharSet{{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}};
    const char32_t code = input_.character();
    return {kCharacter, {{code, code}}};
  }

  Expression group(size_t depth) {
    for (const char* opening : {"?=", "?!", "?<=", "?<!"}) {
      if (input_.take(opening)) input_.reject("uses a lookaround that does not follow a leading ^");
    }
    if (input_.take("?P<") || input_.take("?<")) {
      while (!input_.take(">")) input_.character();
    } else if (!input_.take("?:") && input_.take("?")) {
      input_.reject("uses a flag or a kind of group that is not supported");
    }
    Expression inside = choice(depth);
    input_.expect(")");
    return inside;
  }

  Scanner& input_;
  Budget& budget_;
};

// Thompson's construction, and then the subset construction.
class Determinizer {
 public:
  Determinizer(const Expression& expression, bool skips_head, bool skips_tail, Budget& budget)
      : budget_(budget), skips_tail_(skips_tail) {
    add({kCharacter, skips_tail ? &anything_ : &nothing_, {kFinal}});
    start_ = compile(expression, kFinal);
    if (!skips_head) return;
    start_ = add({kChoice, nullptr, {start_}});
    const uint32_t skip = add({kCharacter, &anything_, {start_}});
    nodes_[start_].next.push_back(skip);
  }

  Automaton run() {
    visits_.assign(nodes_.size(), 0);
    // The first key is marked, since only there can ^ be passed.
    return explore(Nodes{}, budget_, [&](const Nodes& key, const auto& add_edge) {
      const bool at_start = key.empty();
      const Nodes from = at_start ? Nodes{start_} : key;
      const Nodes live = closure(from, at_start, false);
      const std::vector<char32_t> cuts = boundaries(live);
      for (size_t i = 0; i + 1 < cuts.size(); ++i) {
        Nodes next = after(live, cuts[i]);
        if (!next.empty()) add_edge(cuts[i], cuts[i + 1] - 1, std::move(next));
      }
      return std::ranges::count(closure(from, at_start, true), kFinal) > 0;
    });
  }

 private:
  using Nodes = std::vector<uint32_t>;
  static constexpr uint32_t kFinal = 0;

  struct Node {
    Expression::Kind kind;
    const CharSet* characters;
    Nodes next;
  };

  uint32_t add(Node node) {
    constexpr size_t kStepsPerNode = 8;
    budget_.spend(kStepsPerNode);
    nodes_.push_back(std::move(node));
    return static_cast<uint32_t>(nodes_.size() - 1);
  }

  // Returns the node from which the expression leads to `next`.
  uint32_t compile(const Expression& expression, uint32_t next) {
    const std::vector<Expression>& parts = expression.parts;
    budget_.spend(parts.size());  // Some, such as a{0}, add no node.
    switch (expression.kind) {
      case kSequence:
        for (size_t i = parts.size(); i-- > 0;) next = compile(parts[i], next);
        return next;
      case kChoice: {
        Nodes branches;
        for (const Expression& part : parts) branches.push_back(compile(part, next));
        return add({kChoice, nullptr, std::move(branches)});
      }
      case kRepeat: return compile_repeat(parts[0], expression.bounds, next);
      default: return add({expression.kind, &expression.characters, {next}});
    }
  }

  uint32_t compile_repeat(const Expression& body, Bounds bounds, uint32_t exit) {
    uint32_t entry = exit;
    if (bounds.most == kUnbounded) {
      entry = add({kChoice, nullptr, {exit}});
      const uint32_t again = compile(body, entry);
      nodes_[entry].next.push_back(again);
    } else {
      for (uint32_t i = bounds.least; i < bounds.most; ++i) {
        entry = add({kChoice, nullptr, {exit, compile(body, entry)}});
      }
    }
    for (uint32_t i = 0; i < bounds.least; ++i) entry = compile(body, entry);
    return entry;
  }

  // The nodes that read a character, among those reached without reading one.
  Nodes closure(Nodes pending, bool at_start, bool at_end) {
    ++visit_;
    Nodes readers;
    while (!pending.empty()) {
      const uint32_t id = pending.back();
      pending.pop_back();
      budget_.spend(1);
      if (std::exchange(visits_[id], visit_) == visit_) continue;
      const Node& node = nodes_[id];
      if (node.kind == kCharacter) {
        readers.push_back(id);
      } else if ((node.kind != kStart || at_start) && (node.kind != kEnd || at_end)) {
        pending.insert(pending.end(), node.next.begin(), node.next.end());
      }
    }
    return readers;
  }

  std::vector<char32_t> boundaries(const Nodes& live) {
    std::vector<char32_t> cuts;
    for (const uint32_t id : live) {
      budget_.spend(nodes_[id].characters->ranges().size());
      for (const CharSet::Range& range : nodes_[id].characters->ranges()) {
        cuts.insert(cuts.end(), {range.first, range.last + 1});
      }
    }
    return sorted_set(std::move(cuts));
  }

  Nodes after(const Nodes& live, char32_t code) {
    budget_.spend(live.size());
    Nodes next;
    for (const uint32_t id : live) {
      // After a match, nothing that follows matters.
      if (id == kFinal && skips_tail_) return {kFinal};
      if (nodes_[id].characters->contains(code)) next.push_back(nodes_[id].next[0]);
    }
    return sorted_set(std::move(next));
  }

  template <typename T>
  static std::vector<T> sorted_set(std::vector<T> values) {
    std::ranges::sort(values);
    values.erase(std::unique(values.begin(), values.end()), values.end());
    return values;
  }

  Budget& budget_;
  bool skips_tail_;
  CharSet anything_ = CharSet::all();
  CharSet nothing_;
  std::vector<Node> nodes_;
  uint32_t start_;
  std::vector<uint32_t> visits_;  // By node, the last closure that came by.
  uint32_t visit_ = 0;
};

}  // namespace

Automaton compile_regex(std::string_view pattern, Match match, Budget& budget) {
  budget.spend(pattern.size());
  Scanner input(pattern);
  RegexParser parser(input, budget);
  const bool looks_ahead = pattern.starts_with("^(?=") || pattern.starts_with("^(?!");
  Automaton result = Automaton::anything();
  if (looks_ahead) input.take("^");
  while (looks_ahead && (input.rest().starts_with("(?=") || input.rest().starts_with("(?!"))) {
    const bool positive = input.rest()[2] == '=';
    input.skip(3);
    Automaton ahead = Determinizer(parser.choice(1), false, true, budget).run();
    input.expect(")");
    if (!positive) ahead = complement(std::move(ahead));
    result = intersect(result, ahead, budget);
  }

  const Expression rest = parser.choice(0);
  if (!input.rest().empty()) input.reject("has a ')' that closes nothing");
  if (looks_ahead && rest.parts.size() > 1)
    input.reject("has both a lookahead and a top-level '|'");
  const bool anywhere = match == Match::kAnywhere;
  Automaton main = Determinizer(rest, anywhere && !looks_ahead, anywhere, budget).run();
  return looks_ahead ? intersect(result, main, budget) : main;
}

Automaton containing(std::span<const std::string> words, Budget& budget) {
  Expression choice{kChoice};
  for (const std::string& word : words) {
    budget.spend(16 * word.size());
    Expression& sequence = choice.parts.emplace_back(Expression{kSequence});
    for (const std::string_view character : text::split_characters(word)) {
      const char32_t code = text::first_character(character).code;
      sequence.parts.push_back({kCharacter, {{code, code}}});
    }
  }
  return Determinizer(choice, true, true, budget).run();
}

}  // namespace isoline::grammar
