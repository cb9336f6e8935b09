#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "text/grammar/automaton.h"
#include "text/grammar/grammar.h"

namespace isoline::grammar {

// Puts a grammar together. Every function throws an InputError once it has grown too large.
class Builder {
 public:
  using Speller = std::function<RuleId(const CharSet&)>;

  Budget& budget() { return budget_; }

  RuleId literal(const std::string& text);
  RuleId literal_with_cut(const std::string& text);  // Once it is read, no other parse goes on.
  RuleId character(const CharSet& set);              // In UTF-8.
  RuleId sequence(const std::vector<RuleId>& parts);
  RuleId choice(const std::vector<RuleId>& branches);
  RuleId repeat(RuleId body, Bounds bounds = {});
  RuleId optional(RuleId body) { return repeat(body, {.most = 1}); }
  // The automaton's texts of the given length. `spell` writes a character; by default, as it is.
  RuleId text(const Automaton& automaton, Bounds length = {}, const Speller& spell = {});
  // Any text that holds none of `words`.
  RuleId text_without(const std::vector<std::string>& words);

  struct Member {
    RuleId rule;
    enum class Count : uint8_t { kOnce, kAtMostOnce, kAny } count;
  };
  static constexpr size_t kMaxUnordered = 64;  // Of the members that are counted.
  // The members in any order, each after one of the two rules.
  RuleId unordered(const std::vector<Member>& members, RuleId before_first, RuleId before_later);

  // The texts of another grammar, with the escapes of a JSON string or as they are.
  RuleId embed(const Grammar& other, bool escaped);

  // The rule that `build` gave when this key was first seen. Tools have much in common.
  RuleId shared(const std::string& key, const std::function<RuleId()>& build);

  // A rule that matches nothing until it is given states and edges, or branches.
  RuleId add_rule(Bounds calls = {});
  void add_branch(RuleId rule, RuleId branch);
  StateId start_of(RuleId rule) const { return grammar_.rules[rule].start; }
  StateId add_state(RuleId rule, bool accepting = false);
  void add_call(StateId from, RuleId rule, StateId to);
  void add_skip(StateId from, StateId to);
  void accept_at(StateId state) { grammar_.states[state].accepting = true; }
  void make_unique(RuleId items) { grammar_.rules[items].is_unique = true; }

  // Refuses a grammar that nothing matches.
  std::shared_ptr<const Grammar> finish(RuleId root);

 private:
  void add_utf8(StateId from, CharSet::Range range, StateId to);
  void add_bytes(StateId from, std::string_view bytes, StateId to);
  void add_escaped(StateId from, Grammar::ByteEdge edge);

  Grammar grammar_;
  Budget budget_{kCompileSteps};
  std::map<std::string, RuleId> literals_;
  std::map<CharSet, RuleId> characters_;
  std::map<std::string, RuleId> shared_;
};

}  // namespace isoline::grammar
