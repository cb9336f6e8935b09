#include "text/grammar/automaton.h"

#include <algorithm>

#include "text/unicode.h"

namespace isoline::grammar {
namespace {

char32_t take_character(std::string_view& rest) {
  const text::Character first = text::first_character(rest);
  rest.remove_prefix(first.size);
  return first.code;
}

}  // namespace

Automaton Automaton::one_of(std::span<const std::string> texts, Budget& budget) {
  Automaton trie{{State{}}};
  for (const std::string& text : texts) {
    budget.spend(text.size());
    uint32_t at = 0;
    for (std::string_view rest = text; !rest.empty();) {
      const char32_t code = take_character(rest);
      std::vector<Edge>& edges = trie.states[at].edges;
      const auto edge = std::ranges::lower_bound(edges, code, {}, &Edge::first);
      if (edge != edges.end() && edge->first == code) {
        at = edge->target;
      } else {
        budget.spend(4 + (edges.end() - edge) / 64);  // The later edges must move.
        at = static_cast<uint32_t>(trie.states.size());
        edges.insert(edge, {code, code, at});
        trie.states.emplace_back();
      }
    }
    trie.states[at].accepting = true;
  }
  return trie;
}

bool Automaton::accepts(std::string_view text) const {
  uint32_t at = 0;
  while (!text.empty()) {
    const char32_t code = take_character(text);
    const auto edge = std::ranges::lower_bound(states[at].edges, code, {}, &Edge::last);
    if (edge == states[at].edges.end() || edge->first > code) return false;
    at = edge->target;
  }
  return states[at].accepting;
}

Automaton intersect(const Automaton& a, const Automaton& b, Budget& budget) {
  using Pair = std::pair<uint32_t, uint32_t>;
  return explore(Pair{0, 0}, budget, [&](const Pair& at, const auto& add_edge) {
    const Automaton::State& left = a.states[at.first];
    const Automaton::State& right = b.states[at.second];
    budget.spend(left.edges.size() + right.edges.size());
    auto x = left.edges.begin();
    auto y = right.edges.begin();
    while (x != left.edges.end() && y != right.edges.end()) {
      const char32_t first = std::max(x->first, y->first);
      const char32_t last = std::min(x->last, y->last);
      if (first <= last) add_edge(first, last, Pair{x->target, y->target});
      ++(x->last < y->last ? x : y);
    }
    return left.accepting && right.accepting;
  });
}

Automaton at_least(const Automaton& automaton, uint32_t length, Budget& budget) {
  using Read = std::pair<uint32_t, uint32_t>;  // A state, and how many characters are still due.
  return explore(Read{0, length}, budget, [&](const Read& read, const auto& add_edge) {
    const auto [state, due] = read;
    for (const Automaton::Edge& edge : automaton.states[state].edges) {
      add_edge(edge.first, edge.last, Read{edge.target, due > 0 ? due - 1 : 0});
    }
    return due == 0 && automaton.states[state].accepting;
  });
}

Automaton complement(Automaton automaton) {
  const auto sink = static_cast<uint32_t>(automaton.states.size());
  automaton.states.emplace_back();
  for (Automaton::State& state : automaton.states) {
    std::vector<Automaton::Edge> edges;
    char32_t next = 0;
    for (const Automaton::Edge& edge : state.edges) {
      if (edge.first > next) edges.push_back({next, edge.first - 1, sink});
      edges.push_back(edge);
      next = edge.last + 1;
    }
    if (next <= kLastCharacter) edges.push_back({next, kLastCharacter, sink});
    state = {std::move(edges), !state.accepting};
  }
  return automaton;
}

}  // namespace isoline::grammar
