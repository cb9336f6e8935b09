#include "text/grammar/regex.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "text/grammar/regex_parser.h"
#include "text/unicode.h"

namespace isoline::grammar {
namespace {

template <typename T>
std::vector<T> sorted_set(std::vector<T> values) {
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
  return values;
}

// Thompson's construction, and then the subset construction.
//
// A thread that passes a lookahead takes it along, as threads of its own that must or must not come
// to a match. A lookbehind is an automaton that runs beside the threads from the start of the text.
class Determinizer {
  using enum Expression::Kind;

 public:
  Determinizer(const Expression& expression, bool skips_head, bool skips_tail, Budget& budget)
      : budget_(budget) {
    intern({});
    add({kCharacter, &anything_, {kMatched}});
    add({kCharacter, &nothing_, {kEnded}});
    start_ = compile(expression, skips_tail ? kMatched : kEnded);
    if (!skips_head) return;
    start_ = add({kChoice, nullptr, {start_}});
    const uint32_t skip = add({kCharacter, &anything_, {start_}});
    nodes_[start_].next.push_back(skip);
  }

  Automaton run() {
    visits_.assign(nodes_.size(), 0);
    // The first key has no threads, since only there can ^ be passed.
    const Key first{{}, std::vector<uint32_t>(lookbehinds_.size())};
    return explore(first, budget_, [&](const Key& key, const auto& add_edge) {
      const auto& [threads, behind] = key;
      const Threads from = threads.empty() ? Threads{{start_, 0}} : threads;
      const Threads live = closure(from, {behind, threads.empty(), false});
      const std::vector<char32_t> cuts = boundaries(live, behind);
      for (size_t i = 0; i + 1 < cuts.size(); ++i) {
        Threads next = after(live, cuts[i]);
        if (next.empty()) continue;
        add_edge(cuts[i], cuts[i + 1] - 1, Key{std::move(next), after(behind, cuts[i])});
      }
      return matches(closure(from, {behind, threads.empty(), true}));
    });
  }

 private:
  static constexpr uint32_t kMatched = 0;  // Nothing that follows matters.
  static constexpr uint32_t kEnded = 1;    // Nothing may follow.

  struct Node {
    Expression::Kind kind;
    const CharSet* characters;
    std::vector<uint32_t> next;
    uint32_t inside = 0;  // A lookahead's first node, or a lookbehind's index.
    bool is_negated = false;
  };

  struct Thread {
    uint32_t node;
    uint32_t lookaheads;  // The id of those that are undecided; 0 for none.

    auto operator<=>(const Thread&) const = default;
  };
  using Threads = std::vector<Thread>;
  using Lookahead = std::pair<Threads, bool>;  // And whether it is negated.
  using Lookaheads = std::vector<Lookahead>;
  using States = std::vector<uint32_t>;  // Of the lookbehinds.
  using Key = std::pair<Threads, States>;

  struct Place {
    const States& behind;
    bool at_start;
    bool at_end;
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
    budget_.spend(1 + parts.size());  // Some, such as a{0} and (?i), add no node.
    switch (expression.kind) {
      case kSequence:
        for (size_t i = parts.size(); i-- > 0;) next = compile(parts[i], next);
        return next;
      case kChoice: {
        std::vector<uint32_t> branches;
        branches.reserve(parts.size());
        for (const Expression& part : parts) branches.push_back(compile(part, next));
        return add({kChoice, nullptr, std::move(branches)});
      }
      case kRepeat: return compile_repeat(parts[0], expression.bounds, next);
      case kLookahead:
      case kLookbehind:
        return add(
            {expression.kind, nullptr, {next}, inside_of(expression), expression.is_negated});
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

  // The copies that a repeat makes of a lookaround share it.
  uint32_t inside_of(const Expression& lookaround) {
    if (const auto known = insides_.find(&lookaround); known != insides_.end())
      return known->second;
    if (lookaround.kind == kLookahead) {
      const uint32_t first = compile(lookaround.parts[0], kMatched);
      return insides_[&lookaround] = first;
    }
    lookbehinds_.push_back(Determinizer(lookaround.parts[0], true, false, budget_).run());
    return insides_[&lookaround] = static_cast<uint32_t>(lookbehinds_.size() - 1);
  }

  // Leaves out those that have been met. None if one has failed.
  std::optional<uint32_t> intern(Lookaheads lookaheads) {
    Lookaheads undecided;
    for (Lookahead& lookahead : lookaheads) {
      const auto& [threads, is_negated] = lookahead;
      budget_.spend(8 + threads.size());
      const bool has_matched = std::ranges::count(threads, Thread{kMatched, 0}) > 0;
      if (!has_matched && !threads.empty()) {
        undecided.push_back(std::move(lookahead));
      } else if (has_matched == is_negated) {
        return std::nullopt;
      }
    }
    const auto [entry, is_new] = ids_.try_emplace(sorted_set(std::move(undecided)), ids_.size());
    if (is_new) lookaheads_.push_back(&entry->first);
    return entry->second;
  }

  // Replaces the threads of each lookahead.
  template <typename Change>
  std::optional<uint32_t> changed(uint32_t id, const Change& change) {
    if (id == 0) return 0;
    Lookaheads lookaheads = *lookaheads_[id];
    for (auto& [threads, is_negated] : lookaheads) threads = change(threads);
    return intern(std::move(lookaheads));
  }

  // The threads that read a character, among those reached without reading one.
  Threads closure(const Threads& from, const Place& place) {
    Threads pending;
    for (const Thread& thread : from) {
      const auto close = [&](const Threads& inner) { return closure(inner, place); };
      if (const auto id = changed(thread.lookaheads, close)) pending.push_back({thread.node, *id});
    }
    const uint32_t visit = ++visit_;
    std::set<Thread> seen;  // Those with lookaheads.
    Threads readers;
    while (!pending.empty()) {
      const Thread thread = pending.back();
      pending.pop_back();
      budget_.spend(thread.lookaheads == 0 ? 1 : 4);
      if (thread.lookaheads == 0 ? std::exchange(visits_[thread.node], visit) == visit
                                 : !seen.insert(thread).second) {
        continue;
      }
      if (nodes_[thread.node].kind == kCharacter) {
        readers.push_back(thread);
      } else if (const std::optional<uint32_t> id = pass(thread, place)) {
        for (const uint32_t next : nodes_[thread.node].next) pending.push_back({next, *id});
      }
    }
    return sorted_set(std::move(readers));
  }

  // The thread's lookaheads beyond a node that reads nothing. None if it cannot pass.
  std::optional<uint32_t> pass(const Thread& thread, const Place& place) {
    const Node& node = nodes_[thread.node];
    if (node.kind == kLookahead) {
      Lookaheads lookaheads = *lookaheads_[thread.lookaheads];
      lookaheads.emplace_back(closure({{node.inside, 0}}, place), node.is_negated);
      return intern(std::move(lookaheads));
    }
    const bool fails =
        (node.kind == kStart && !place.at_start) || (node.kind == kEnd && !place.at_end) ||
        (node.kind == kLookbehind &&
         lookbehinds_[node.inside].states[place.behind[node.inside]].accepting == node.is_negated);
    return fails ? std::nullopt : std::optional(thread.lookaheads);
  }

  // At the end of the text.
  bool matches(const Threads& live) {
    budget_.spend(live.size());
    return std::ranges::any_of(live, [&](const Thread& thread) {
      return thread.node <= kEnded &&
             std::ranges::all_of(*lookaheads_[thread.lookaheads], [&](const Lookahead& lookahead) {
               return matches(lookahead.first) != lookahead.second;
             });
    });
  }

  void find_sets(const Threads& live, std::set<const CharSet*>& sets) {
    budget_.spend(live.size());
    for (const Thread& thread : live) {
      sets.insert(nodes_[thread.node].characters);
      for (const Lookahead& inner : *lookaheads_[thread.lookaheads]) find_sets(inner.first, sets);
    }
  }

  std::vector<char32_t> boundaries(const Threads& live, const States& behind) {
    std::set<const CharSet*> sets;
    find_sets(live, sets);
    std::vector<char32_t> cuts;
    const auto cut_at = [&](const auto& ranges) {
      budget_.spend(ranges.size());
      for (const auto& range : ranges) cuts.insert(cuts.end(), {range.first, range.last + 1});
    };
    for (const CharSet* set : sets) cut_at(set->ranges());
    for (size_t i = 0; i < behind.size(); ++i) cut_at(lookbehinds_[i].states[behind[i]].edges);
    return sorted_set(std::move(cuts));
  }

  Threads after(const Threads& live, char32_t code) {
    budget_.spend(live.size());
    if (!live.empty() && live.front() == Thread{kMatched, 0}) return {live.front()};
    Threads next;
    for (const Thread& thread : live) {
      const Node& node = nodes_[thread.node];
      if (!node.characters->contains(code)) continue;
      const auto read = [&](const Threads& inner) { return after(inner, code); };
      if (const auto id = changed(thread.lookaheads, read)) next.push_back({node.next[0], *id});
    }
    return sorted_set(std::move(next));
  }

  // A lookbehind may match anywhere, so its automaton has an edge for every character.
  States after(States behind, char32_t code) {
    budget_.spend(behind.size());
    for (size_t i = 0; i < behind.size(); ++i) {
      const std::vector<Automaton::Edge>& edges = lookbehinds_[i].states[behind[i]].edges;
      behind[i] = std::ranges::lower_bound(edges, code, {}, &Automaton::Edge::last)->target;
    }
    return behind;
  }

  Budget& budget_;
  CharSet anything_ = CharSet::all();
  CharSet nothing_;
  std::vector<Node> nodes_;
  uint32_t start_;
  std::map<const Expression*, uint32_t> insides_;
  std::vector<Automaton> lookbehinds_;
  std::map<Lookaheads, uint32_t> ids_;
  std::vector<const Lookaheads*> lookaheads_;
  std::vector<uint32_t> visits_;  // By node, the last closure that came by.
  uint32_t visit_ = 0;
};

}  // namespace

Automaton compile_regex(std::string_view pattern, Match match, Budget& budget) {
  const bool anywhere = match == Match::kAnywhere;
  return Determinizer(parse_regex(pattern, budget), anywhere, anywhere, budget).run();
}

Automaton containing(std::span<const std::string> words, Budget& budget) {
  using enum Expression::Kind;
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
