#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "text/grammar/scanner.h"

// Constraints on a reply. Schemas, regular expressions and the rest all become a Grammar, and a
// Matcher follows one token by token.
namespace isoline::grammar {

using RuleId = uint32_t;
using StateId = uint32_t;

// A context-free grammar over bytes. Each rule is a small automaton, whose edges read a byte, call
// a rule, or skip ahead. A rule may bound the number of its calls, so `maxLength: 65536` is a
// counter rather than 65,536 states. Likewise, members in any order are a bit each rather than a
// state for each subset.
struct Grammar {
  struct ByteEdge {
    uint8_t first;
    uint8_t last;
    StateId target;
  };

  struct Call {
    RuleId rule;
    StateId target;
    uint64_t bit = 0;  // If it has one, it is made at most once.
    // It reads nothing, and only shows the analysis that the calls which are required can be made.
    bool is_assumed = false;
  };

  struct State {
    RuleId rule;
    bool accepting = false;
    std::vector<ByteEdge> bytes;
    std::vector<Call> calls;
    std::vector<StateId> skips;
    Bounds calls_left;  // On the way to an accepting state.
    bool cuts = false;  // As in a PEG: the byte that leads here ends every other parse.
  };

  struct Rule {
    StateId start;
    Bounds calls;
    bool repeats = false;       // It only calls one rule, over and over.
    bool nullable = false;      // It matches the empty text.
    uint32_t longest_exit = 0;  // The largest calls_left.least of its states.
    // If set, it has no bounds, and is complete once the calls with these bits have been made.
    std::optional<uint64_t> required;
    bool is_unique =
        false;  // It is the inside of a JSON array or object, and repeats no item or key.
  };

  std::vector<State> states;
  std::vector<Rule> rules;
  RuleId root = 0;

  // Removes the edges from which no match can be completed, and fills in what is derived. Returns
  // false if nothing matches at all.
  bool analyze();
};

}  // namespace isoline::grammar
