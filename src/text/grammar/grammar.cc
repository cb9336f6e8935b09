#include "text/grammar/grammar.h"

#include <algorithm>
#include <deque>

namespace isoline::grammar {
namespace {

// An edge, seen from its target.
struct Arrival {
  StateId from;
  enum class By : uint8_t { kByte, kCall, kSkip } by;
  RuleId rule;
};
using Arrivals = std::vector<std::vector<Arrival>>;

Arrivals arrivals_of(const Grammar& grammar) {
  Arrivals arrivals(grammar.states.size());
  for (StateId id = 0; id < grammar.states.size(); ++id) {
    const Grammar::State& state = grammar.states[id];
    for (const auto& edge : state.bytes) arrivals[edge.target].push_back({id, Arrival::By::kByte});
    for (const StateId target : state.skips) arrivals[target].push_back({id, Arrival::By::kSkip});
    for (const auto& call : state.calls) {
      arrivals[call.target].push_back({id, Arrival::By::kCall, call.rule});
    }
  }
  return arrivals;
}

// The states from which their rule can be completed; with `empty_text`, without reading anything.
std::vector<bool> completable(const Grammar& grammar, const Arrivals& arrivals, bool empty_text) {
  std::vector<bool> marked(grammar.states.size());
  std::vector<std::vector<StateId>> blocked(grammar.rules.size());  // Callers, by what they await.
  std::vector<StateId> pending;
  for (StateId id = 0; id < grammar.states.size(); ++id) {
    const Grammar::Rule& rule = grammar.rules[grammar.states[id].rule];
    const bool must_read = rule.calls.least > 0 && !rule.repeats;
    if (grammar.states[id].accepting && !(empty_text && must_read)) pending.push_back(id);
  }
  while (!pending.empty()) {
    const StateId id = pending.back();
    pending.pop_back();
    if (marked[id]) continue;
    marked[id] = true;
    if (const RuleId rule = grammar.states[id].rule; grammar.rules[rule].start == id) {
      pending.insert(pending.end(), blocked[rule].begin(), blocked[rule].end());
    }
    for (const Arrival& edge : arrivals[id]) {
      if (edge.by == Arrival::By::kByte && empty_text) continue;
      const bool waits = edge.by == Arrival::By::kCall && !marked[grammar.rules[edge.rule].start];
      (waits ? blocked[edge.rule] : pending).push_back(edge.from);
    }
  }
  return marked;
}

void remove_dead_ends(Grammar& grammar) {
  const std::vector<bool> live = completable(grammar, arrivals_of(grammar), false);
  for (Grammar::State& state : grammar.states) {
    std::erase_if(state.bytes, [&](const auto& edge) { return !live[edge.target]; });
    std::erase_if(state.skips, [&](StateId target) { return !live[target]; });
    std::erase_if(state.calls, [&](const Grammar::Call& call) {
      return !live[call.target] || !live[grammar.rules[call.rule].start];
    });
  }
}

void count_fewest_calls(std::vector<Grammar::State>& states, const Arrivals& arrivals) {
  std::deque<StateId> nearest_first;
  for (StateId id = 0; id < states.size(); ++id) {
    states[id].calls_left.least = states[id].accepting ? 0 : kUnbounded;
    if (states[id].accepting) nearest_first.push_back(id);
  }
  while (!nearest_first.empty()) {
    const StateId id = nearest_first.front();
    nearest_first.pop_front();
    for (const Arrival& edge : arrivals[id]) {
      const bool counts = edge.by == Arrival::By::kCall;
      const uint32_t calls = states[id].calls_left.least + (counts ? 1 : 0);
      if (calls >= states[edge.from].calls_left.least) continue;
      states[edge.from].calls_left.least = calls;
      counts ? nearest_first.push_back(edge.from) : nearest_first.push_front(edge.from);
    }
  }
}

// States that can reach a loop are never settled, and stay unbounded.
void count_most_calls(std::vector<Grammar::State>& states, const Arrivals& arrivals) {
  std::vector<size_t> unsettled_edges(states.size());
  std::vector<uint32_t> longest(states.size());
  std::vector<StateId> settled;
  for (StateId id = 0; id < states.size(); ++id) {
    Grammar::State& state = states[id];
    state.calls_left.most = kUnbounded;
    unsettled_edges[id] = state.bytes.size() + state.calls.size() + state.skips.size();
    if (unsettled_edges[id] == 0) settled.push_back(id);
  }
  while (!settled.empty()) {
    const StateId id = settled.back();
    settled.pop_back();
    states[id].calls_left.most = longest[id];
    for (const Arrival& edge : arrivals[id]) {
      const uint32_t calls = longest[id] + (edge.by == Arrival::By::kCall ? 1 : 0);
      longest[edge.from] = std::max(longest[edge.from], calls);
      if (--unsettled_edges[edge.from] == 0) settled.push_back(edge.from);
    }
  }
}

bool is_dead(const Grammar::State& state) { return state.calls_left.least == kUnbounded; }

// Returns whether there were any.
bool empty_rules_that_miss_their_bounds(Grammar& grammar) {
  bool found = false;
  for (RuleId id = 0; id < grammar.rules.size(); ++id) {
    const Bounds wanted = grammar.rules[id].calls;
    Grammar::State& start = grammar.states[grammar.rules[id].start];
    if (is_dead(start) || std::max(wanted.least, start.calls_left.least) <=
                              std::min(wanted.most, start.calls_left.most)) {
      continue;
    }
    start = {.rule = id};
    found = true;
  }
  return found;
}

}  // namespace

bool Grammar::analyze() {
  // Each round settles one more level of bounds within bounds.
  Budget budget(kCompileSteps);
  Arrivals arrivals;
  do {
    budget.spend(4 * states.size());
    remove_dead_ends(*this);
    arrivals = arrivals_of(*this);
    count_fewest_calls(states, arrivals);
    count_most_calls(states, arrivals);
  } while (empty_rules_that_miss_their_bounds(*this));

  const std::vector<bool> ends_unread = completable(*this, arrivals, true);
  for (Rule& rule : rules) {
    rule.nullable = ends_unread[rule.start];
    if (rule.nullable) rule.calls.least = 0;  // Empty repeats make up any count.
  }
  for (const State& state : states) {
    uint32_t& longest = rules[state.rule].longest_exit;
    if (!is_dead(state)) longest = std::max(longest, state.calls_left.least);
  }
  return !is_dead(states[rules[root].start]);
}

}  // namespace isoline::grammar
