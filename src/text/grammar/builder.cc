#include "text/grammar/builder.h"

#include "base/json.h"
#include "text/grammar/regex.h"
#include "text/unicode.h"

namespace isoline::grammar {

RuleId Builder::add_rule(Bounds calls) {
  const auto rule = static_cast<RuleId>(grammar_.rules.size());
  grammar_.rules.push_back({add_state(rule), calls});
  return rule;
}

StateId Builder::add_state(RuleId rule, bool accepting) {
  constexpr size_t kStepsPerState = 16;
  budget_.spend(kStepsPerState);
  grammar_.states.push_back({rule, accepting});
  return static_cast<StateId>(grammar_.states.size() - 1);
}

void Builder::add_call(StateId from, RuleId rule, StateId to) {
  budget_.spend(2);
  grammar_.states[from].calls.push_back({rule, to});
}

void Builder::add_skip(StateId from, StateId to) { grammar_.states[from].skips.push_back(to); }

void Builder::add_branch(RuleId rule, RuleId branch) {
  add_call(start_of(rule), branch, add_state(rule, true));
}

RuleId Builder::literal(const std::string& text) {
  budget_.spend(text.size() / 8);
  if (const auto known = literals_.find(text); known != literals_.end()) return known->second;
  const RuleId rule = add_rule();
  const StateId end = text.empty() ? start_of(rule) : add_state(rule);
  add_bytes(start_of(rule), text, end);
  accept_at(end);
  return literals_[text] = rule;
}

RuleId Builder::literal_with_cut(const std::string& text) {
  const RuleId rule = add_rule();
  const StateId end = add_state(rule, true);
  add_bytes(start_of(rule), text, end);
  grammar_.states[end].cuts = true;
  return rule;
}

RuleId Builder::character(const CharSet& set) {
  if (const auto known = characters_.find(set); known != characters_.end()) return known->second;
  const RuleId rule = add_rule();
  const StateId end = add_state(rule, true);
  for (const CharSet::Range same_length : {CharSet::Range{0, 0x7F},
                                           {0x80, 0x7FF},
                                           {0x800, 0xD7FF},
                                           {0xE000, 0xFFFF},
                                           {0x10000, kLastCharacter}}) {
    const CharSet part = set & CharSet{same_length};
    for (const CharSet::Range& range : part.ranges()) add_utf8(start_of(rule), range, end);
  }
  return characters_[set] = rule;
}

// Splits the range until each of its bytes varies independently of the others.
void Builder::add_utf8(StateId from, CharSet::Range range, StateId to) {
  const std::string first = text::to_utf8(range.first);
  const std::string last = text::to_utf8(range.last);
  for (size_t trailing = 1; trailing < first.size(); ++trailing) {
    const char32_t low_bits = (1U << (6 * trailing)) - 1;
    if ((range.first | low_bits) == (range.last | low_bits)) break;
    const bool starts_whole = (range.first & low_bits) == 0;
    if (starts_whole && (range.last & low_bits) == low_bits) continue;
    const char32_t cut = starts_whole ? range.last & ~low_bits : (range.first | low_bits) + 1;
    add_utf8(from, {range.first, cut - 1}, to);
    add_utf8(from, {cut, range.last}, to);
    return;
  }
  for (size_t i = 0; i < first.size(); ++i) {
    const StateId next = i + 1 == first.size() ? to : add_state(grammar_.states[to].rule);
    grammar_.states[from].bytes.push_back(
        {static_cast<uint8_t>(first[i]), static_cast<uint8_t>(last[i]), next});
    from = next;
  }
}

RuleId Builder::sequence(const std::vector<RuleId>& parts) {
  if (parts.size() == 1) return parts[0];
  const RuleId rule = add_rule();
  StateId at = start_of(rule);
  for (const RuleId part : parts) {
    const StateId next = add_state(rule);
    add_call(at, part, next);
    at = next;
  }
  accept_at(at);
  return rule;
}

RuleId Builder::choice(const std::vector<RuleId>& branches) {
  if (branches.size() == 1) return branches[0];
  const RuleId rule = add_rule();
  const StateId end = add_state(rule, true);
  for (const RuleId branch : branches) add_call(start_of(rule), branch, end);
  return rule;
}

RuleId Builder::repeat(RuleId body, Bounds bounds) {
  const RuleId rule = add_rule(bounds);
  grammar_.rules[rule].repeats = true;
  const StateId loop = bounds.least == 0 ? start_of(rule) : add_state(rule);
  if (bounds.least > 0) add_call(start_of(rule), body, loop);
  add_call(loop, body, loop);
  accept_at(loop);
  return rule;
}

RuleId Builder::text(const Automaton& automaton, Bounds length, const Speller& spell) {
  // The matcher checks each bound alone, so they must not both fall in a gap between the lengths
  // that can be reached. No gap is wider than the automaton is large.
  if (length.least > 0 && length.least <= length.most &&
      length.most - length.least + 1 < automaton.states.size()) {
    return text(at_least(automaton, length.least, budget_), {.most = length.most}, spell);
  }
  const RuleId rule = add_rule(length);
  const StateId first = start_of(rule);
  for (size_t i = 1; i < automaton.states.size(); ++i) add_state(rule);
  for (StateId i = 0; i < automaton.states.size(); ++i) {
    if (automaton.states[i].accepting) accept_at(first + i);
    budget_.spend(automaton.states[i].edges.size());
    std::map<uint32_t, std::vector<CharSet::Range>> by_target;
    for (const Automaton::Edge& edge : automaton.states[i].edges) {
      by_target[edge.target].push_back({edge.first, edge.last});
    }
    for (auto& [target, ranges] : by_target) {
      const CharSet set(std::move(ranges));
      add_call(first + i, spell ? spell(set) : character(set), first + target);
    }
  }
  return rule;
}

RuleId Builder::text_without(const std::vector<std::string>& words) {
  return text(complement(containing(words, budget_)));
}

RuleId Builder::unordered(const std::vector<Member>& members, RuleId before_first,
                          RuleId before_later) {
  const RuleId rule = add_rule();
  const StateId empty = add_state(rule, true);
  const StateId begun = add_state(rule, true);
  std::vector<RuleId> required;
  uint64_t required_bits = 0;
  uint64_t next_bit = 1;
  for (const auto& [member, count] : members) {
    const uint64_t bit = count == Member::Count::kAny ? 0 : std::exchange(next_bit, next_bit << 1U);
    for (const auto& [from, before] : {std::pair(empty, before_first), {begun, before_later}}) {
      add_call(from, sequence({before, member}), begun);
      grammar_.states[from].calls.back().bit = bit;
    }
    if (count != Member::Count::kOnce) continue;
    required.push_back(member);
    required_bits |= bit;
  }
  add_call(start_of(rule), sequence(required), empty);
  grammar_.states[start_of(rule)].calls.back().is_assumed = true;
  grammar_.rules[rule].required = required_bits;
  return rule;
}

RuleId Builder::embed(const Grammar& other, bool escaped) {
  const auto first_rule = static_cast<RuleId>(grammar_.rules.size());
  const auto first_state = static_cast<StateId>(grammar_.states.size());
  for (const Grammar::Rule& rule : other.rules)
    grammar_.rules.emplace_back(rule).start += first_state;
  for (const Grammar::State& state : other.states) {
    budget_.spend(state.bytes.size() + state.calls.size());
    const StateId id = add_state(first_rule + state.rule, state.accepting);
    for (const StateId target : state.skips) add_skip(id, first_state + target);
    for (Grammar::Call call : state.calls) {
      call.rule += first_rule;
      call.target += first_state;
      grammar_.states[id].calls.push_back(call);
    }
  }
  for (StateId id = 0; id < other.states.size(); ++id) {
    for (Grammar::ByteEdge edge : other.states[id].bytes) {
      edge.target += first_state;
      escaped ? add_escaped(first_state + id, edge)
              : grammar_.states[first_state + id].bytes.push_back(edge);
    }
  }
  return first_rule + other.root;
}

void Builder::add_escaped(StateId from, Grammar::ByteEdge edge) {
  const CharSet bytes{{edge.first, edge.last}};
  const CharSet special = bytes & (CharSet{{0, 0x1F}} | CharSet::of("\"\\"));
  const CharSet plain = bytes & ~special;
  for (const auto [first, last] : plain.ranges()) {
    grammar_.states[from].bytes.push_back(
        {static_cast<uint8_t>(first), static_cast<uint8_t>(last), edge.target});
  }
  for (const auto [first, last] : special.ranges()) {
    for (char32_t code = first; code <= last; ++code) {
      const std::string quoted = to_text(text::to_utf8(code));
      add_bytes(from, quoted.substr(1, quoted.size() - 2), edge.target);
    }
  }
}

void Builder::add_bytes(StateId from, std::string_view bytes, StateId to) {
  for (size_t i = 0; i < bytes.size(); ++i) {
    const StateId next = i + 1 == bytes.size() ? to : add_state(grammar_.states[to].rule);
    const auto byte = static_cast<uint8_t>(bytes[i]);
    grammar_.states[std::exchange(from, next)].bytes.push_back({byte, byte, next});
  }
}

RuleId Builder::shared(const std::string& key, const std::function<RuleId()>& build) {
  budget_.spend(key.size() / 4);
  if (const auto known = shared_.find(key); known != shared_.end()) return known->second;
  const RuleId rule = build();
  return shared_[key] = rule;
}

std::shared_ptr<const Grammar> Builder::finish(RuleId root) {
  grammar_.root = root;
  if (!grammar_.analyze()) reject("cannot be satisfied by any text");
  return std::make_shared<const Grammar>(std::move(grammar_));
}

}  // namespace isoline::grammar
