#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "text/grammar/budget.h"
#include "text/grammar/char_set.h"

namespace isoline::grammar {

// A deterministic automaton over code points. Unlike grammars, these can be intersected and
// complemented, which is how several constraints on one string or number hold together.
struct Automaton {
  struct Edge {
    char32_t first;
    char32_t last;
    uint32_t target;
  };

  struct State {
    std::vector<Edge> edges;  // Sorted and disjoint.
    bool accepting = false;
  };

  std::vector<State> states;  // It starts in the first. Some may lead to no accepting one.

  static Automaton anything() { return {{State{{{0, kLastCharacter, 0}}, true}}}; }
  static Automaton one_of(std::span<const std::string> texts, Budget& budget);

  bool accepts(std::string_view text) const;
  bool accepts_any() const { return std::ranges::any_of(states, &State::accepting); }
};

Automaton intersect(const Automaton& a, const Automaton& b, Budget& budget);
// Leaves out the texts of fewer than `length` characters.
Automaton at_least(const Automaton& automaton, uint32_t length, Budget& budget);
Automaton complement(Automaton automaton);
inline Automaton subtract(const Automaton& a, Automaton b, Budget& budget) {
  return intersect(a, complement(std::move(b)), budget);
}

// Builds the automaton whose states are the keys reachable from `start`. visit(key, edge) calls
// edge(first, last, next key) in ascending order, and returns whether the key accepts.
template <typename Key, typename Visit>
Automaton explore(Key start, Budget& budget, const Visit& visit) {
  constexpr size_t kStepsPerEdge = 4;
  std::map<Key, uint32_t> ids{{std::move(start), 0}};
  std::vector<const Key*> keys{&ids.begin()->first};
  Automaton result;
  while (result.states.size() < keys.size()) {
    Automaton::State state;
    const auto add_edge = [&](char32_t first, char32_t last, Key next) {
      budget.spend(kStepsPerEdge);
      const auto [entry, is_new] = ids.try_emplace(std::move(next), keys.size());
      if (is_new) keys.push_back(&entry->first);
      std::vector<Automaton::Edge>& edges = state.edges;
      if (!edges.empty() && edges.back().target == entry->second &&
          edges.back().last + 1 == first) {
        edges.back().last = last;
      } else {
        edges.push_back({first, last, entry->second});
      }
    };
    state.accepting = visit(*keys[result.states.size()], add_edge);
    result.states.push_back(std::move(state));
  }
  return result;
}

}  // namespace isoline::grammar
