#include "text/grammar/matcher.h"

#include <algorithm>
#include <functional>
#include <set>

namespace isoline::grammar {
namespace {

constexpr size_t kQuickSteps = 4096;  // About a millisecond.
constexpr size_t kMaxMasks = 64;
constexpr size_t kSpareSize = size_t{1} << 20U;
constexpr size_t kMaxSize = size_t{1} << 23U;

}  // namespace

Matcher::Matcher(std::shared_ptr<const Grammar> grammar) : grammar_(std::move(grammar)) {
  std::array<bool, 257> opens_class{};
  for (const Grammar::State& state : grammar_->states) {
    for (const Grammar::ByteEdge& edge : state.bytes) {
      opens_class[edge.first] = opens_class[edge.last + 1] = true;
    }
  }
  for (size_t byte = 0; byte < class_of_.size(); ++byte) {
    if (byte == 0 || opens_class[byte]) ++classes_;
    class_of_[byte] = static_cast<uint8_t>(classes_ - 1);
  }
  has_unique_arrays_ = std::ranges::any_of(grammar_->rules, &Grammar::Rule::is_unique);
  intern({});
  current_ = intern(close({{grammar_->rules[grammar_->root].start, kOutside, 0, grammar_->root}}));
}

void Matcher::renew_budget() {
  budget_ = Budget(kStepsPerToken, is_hurried_ ? kQuickSteps : SIZE_MAX);
}

bool Matcher::advance(std::string_view bytes) {
  renew_budget();
  Position at{current_, unique_};
  if (!move_on(at, bytes) || !can_avoid_repeat(at)) return false;
  const bool is_crowded = size_ > 2 * size_kept_ + kSpareSize;
  if (is_crowded && is_hurried_) throw TooSlow{};
  current_ = at.set;
  unique_ = std::move(at.unique);
  unique_.settle();
  if (is_crowded) forget_the_past();
  if (size_kept_ > kMaxSize) reject("is too complex: it leaves too many rules open");
  return true;
}

const Matcher::Mask& Matcher::allowed_tokens(const TokenTrie& trie) {
  renew_budget();
  if (!has_unique_arrays_) return grammatical_tokens(trie);
  unique_mask_ = grammatical_tokens(trie);
  forbid_repeats(trie, unique_mask_);
  return unique_mask_;
}

const Matcher::Mask& Matcher::grammatical_tokens(const TokenTrie& trie) {
  budget_.spend(sets_[current_].items->size() / 32);
  const SetId start = with_distant_counts_reset(trie.longest_token);
  if (const auto known = masks_.find(start); known != masks_.end()) return known->second;

  const std::optional<size_t> plain = plain_characters_allowed(start);
  const std::vector<TokenTrie::Node>& nodes = plain ? trie.unplain_nodes : trie.nodes;
  Mask mask = trie.plain_within[plain.value_or(0)];
  std::vector<SetId> path(trie.longest_token + 1, start);
  for (size_t i = 0; i < nodes.size();) {
    const TokenTrie::Node node = nodes[i];
    const SetId next = step(path[node.depth], static_cast<uint8_t>(node.byte));
    if (next == kDead) {
      i = node.after;
      continue;
    }
    path[node.depth + 1] = next;
    mask[node.token / 64] |= uint64_t{1} << (node.token % 64);
    ++i;
  }
  mask[trie.vocabulary_size / 64] &= ~(uint64_t{1} << (trie.vocabulary_size % 64));
  if (masks_.size() == kMaxMasks) masks_.clear();
  return masks_[start] = std::move(mask);
}

// None if it depends on which characters they are.
std::optional<size_t> Matcher::plain_characters_allowed(SetId from) {
  for (size_t count = 0; count < TokenTrie::kMaxPlainLength; ++count) {
    const SetId next = after_plain_character(from);
    if (next == kUnknown) return std::nullopt;
    if (next == kDead) return count;
    if (std::exchange(from, next) == next) break;
  }
  return TokenTrie::kMaxPlainLength;
}

// kUnknown unless they all lead to one set.
Matcher::SetId Matcher::after_plain_character(SetId from) {
  // Each is the first and last value of every byte of some characters.
  constexpr std::array<std::string_view, 11> kSpellings{" !",
                                                        "#[",
                                                        "]\x7F",
                                                        "\xC2\xDF\x80\xBF",
                                                        "\xE0\xE0\xA0\xBF\x80\xBF",
                                                        "\xE1\xEC\x80\xBF\x80\xBF",
                                                        "\xED\xED\x80\x9F\x80\xBF",
                                                        "\xEE\xEF\x80\xBF\x80\xBF",
                                                        "\xF0\xF0\x90\xBF\x80\xBF\x80\xBF",
                                                        "\xF1\xF3\x80\xBF\x80\xBF\x80\xBF",
                                                        "\xF4\xF4\x80\x8F\x80\xBF\x80\xBF"};
  const SetId common = step(from, ' ');
  for (const std::string_view ranges : kSpellings) {
    SetId at = from;
    for (size_t i = 0; i < ranges.size(); i += 2) {
      const auto first = static_cast<uint8_t>(ranges[i]);
      const SetId next = step(at, first);
      for (auto byte = static_cast<uint8_t>(ranges[i + 1]); byte > first; --byte) {
        if (step(at, byte) != next) return kUnknown;
      }
      at = next;
    }
    if (at != common) return kUnknown;
  }
  return common;
}

Matcher::SetId Matcher::find_transition(SetId from, uint8_t byte) {
  Items moved;
  budget_.spend(sets_[from].items->size() / 8 + 1);
  for (const Item& item : *sets_[from].items) {
    budget_.spend(grammar_->states[item.state].bytes.size() / 32);
    for (const Grammar::ByteEdge& edge : grammar_->states[item.state].bytes) {
      if (byte < edge.first || byte > edge.last) continue;
      moved.push_back({edge.target, item.origin, item.calls, item.called_as});
    }
  }
  const auto cuts = [&](const Item& item) { return grammar_->states[item.state].cuts; };
  if (std::ranges::any_of(moved, cuts)) std::erase_if(moved, std::not_fn(cuts));
  name_origins(moved, *sets_[from].items);
  const SetId to = moved.empty() ? kDead : intern(close(std::move(moved)));
  return transitions_[size_t{from} * classes_ + class_of_[byte]] = to;
}

// An origin holds only the items that a rule can return to, and not all of `from`. Calls that
// differ only in where they began are then one, and a repeat within a repeat does not pile them up.
void Matcher::name_origins(Items& moved, const Items& from) {
  if (std::ranges::count(moved, kHere, &Item::origin) == 0) return;
  using Caller = std::pair<RuleId, const Item*>;
  std::vector<Caller> callers;
  for (const Item& item : from) {
    for (const Grammar::Call& call : grammar_->states[item.state].calls)
      callers.emplace_back(call.rule, &item);
  }
  budget_.spend(callers.size() / 2);
  std::ranges::sort(callers);

  std::map<RuleId, SetId> origins;
  for (Item& item : moved) {
    if (item.origin != kHere) continue;
    const auto [origin, is_new] = origins.try_emplace(item.called_as);
    if (is_new) {
      std::set<Item> waiting;
      std::set<RuleId> seen;
      for (std::vector<RuleId> pending{item.called_as}; !pending.empty();) {
        const RuleId rule = pending.back();
        pending.pop_back();
        if (!seen.insert(rule).second) continue;
        for (const auto& [called, caller] :
             std::ranges::equal_range(callers, rule, {}, &Caller::first)) {
          budget_.spend(1);
          waiting.insert(*caller);
          if (caller->origin == kHere) pending.push_back(caller->called_as);
        }
      }
      origin->second = intern({waiting.begin(), waiting.end()});
    }
    item.origin = origin->second;
  }
}

// Earley's prediction and completion. Only the items that can matter later are kept, which is what
// makes sets recur.
Matcher::Items Matcher::close(Items pending) {
  const auto add = [&](const std::optional<Item>& item) {
    budget_.spend(1);
    if (item) pending.push_back(*item);
  };
  std::set<Item> seen;
  Items kept;
  while (!pending.empty()) {
    const Item item = pending.back();
    pending.pop_back();
    if (!seen.insert(item).second) continue;
    const Grammar::State& state = grammar_->states[item.state];
    budget_.spend(state.calls.size() / 8);
    const Grammar::Rule& own = grammar_->rules[state.rule];
    bool matters = !state.bytes.empty() || (own.is_unique && item.state == own.start) ||
                   (item.origin == kOutside && is_complete(item));
    for (const StateId target : state.skips)
      add(Item{target, item.origin, item.calls, item.called_as});
    for (const Grammar::Call& call : state.calls) {
      const std::optional<Item> returned = after_call(item, call);
      if (returned && call.is_assumed) add(returned);
      if (!returned || call.is_assumed) continue;
      const Grammar::Rule& callee = grammar_->rules[call.rule];
      // A tail call leaves nothing to come back to, so right recursion is as cheap as a loop.
      if (is_finished(*returned)) {
        add(Item{callee.start, item.origin, 0, item.called_as});
        continue;
      }
      matters = true;
      add(Item{callee.start, kHere, 0, call.rule});
      if (callee.nullable && call.target != item.state) add(returned);
    }
    if (matters) kept.push_back(item);
    if (!is_complete(item) || item.origin == kHere || item.origin == kOutside) continue;
    for (const Item& caller : resumed_by(item)) add(caller);
  }
  std::ranges::sort(kept);
  return kept;
}

Matcher::Items Matcher::resumed_by(const Item& complete) {
  const Items& callers = *sets_[complete.origin].items;
  Items resumed;
  for (const Item& caller : callers) {
    const std::vector<Grammar::Call>& calls = grammar_->states[caller.state].calls;
    budget_.spend(calls.size() / 8 + 1);
    for (const Grammar::Call& call : calls) {
      if (call.rule != complete.called_as) continue;
      if (const std::optional<Item> returned = after_call(caller, call))
        resumed.push_back(*returned);
    }
  }
  name_origins(resumed, callers);
  return resumed;
}

// None if the rule could no longer keep to its bounds.
std::optional<Matcher::Item> Matcher::after_call(Item caller, const Grammar::Call& call) const {
  const Grammar::State& target = grammar_->states[call.target];
  if (grammar_->rules[target.rule].required) {
    if ((caller.calls & call.bit) != 0) return std::nullopt;
    return Item{call.target, caller.origin, caller.calls | call.bit, caller.called_as};
  }
  const Bounds bounds = grammar_->rules[target.rule].calls;
  const uint64_t calls = caller.calls + 1;
  if (calls + target.calls_left.least > bounds.most) return std::nullopt;
  if (calls + target.calls_left.most < bounds.least) return std::nullopt;
  // Without an upper bound, counting on would only keep equal sets apart.
  const uint64_t counted =
      bounds.most == kUnbounded ? std::min<uint64_t>(calls, bounds.least) : calls;
  return Item{call.target, caller.origin, counted, caller.called_as};
}

bool Matcher::is_complete(const Item& item) const {
  const Grammar::State& state = grammar_->states[item.state];
  const Grammar::Rule& rule = grammar_->rules[state.rule];
  return state.accepting && item.calls >= rule.calls.least &&
         (rule.required.value_or(0) & ~item.calls) == 0;
}

// Complete, and with no way to go on.
bool Matcher::is_finished(const Item& item) const {
  const Grammar::State& state = grammar_->states[item.state];
  const Grammar::Rule& rule = grammar_->rules[state.rule];
  return is_complete(item) && state.bytes.empty() && state.skips.empty() &&
         (state.calls.empty() || (!rule.required && item.calls == rule.calls.most));
}

Matcher::SetId Matcher::intern(Items items) {
  const auto [entry, is_new] = ids_.try_emplace(std::move(items), sets_.size());
  if (!is_new) return entry->second;
  Set set{.items = &entry->first};
  for (const Item& item : entry->first) {
    set.can_end = set.can_end || (item.origin == kOutside && is_complete(item));
    const Grammar::State& state = grammar_->states[item.state];
    const Grammar::Rule& rule = grammar_->rules[state.rule];
    set.can_continue = set.can_continue || !state.bytes.empty();
    set.opens_unique_array = set.opens_unique_array || (rule.is_unique && item.state == rule.start);
  }
  sets_.push_back(set);
  transitions_.resize(sets_.size() * classes_, kUnknown);
  size_ += entry->first.size() + classes_;
  return entry->second;
}

// A set that allows the same tokens as the current one: no token can tell how far off a bound is
// that lies beyond its own length.
Matcher::SetId Matcher::with_distant_counts_reset(size_t horizon) {
  Items items = *sets_[current_].items;
  for (Item& item : items) {
    const Grammar::Rule& rule = grammar_->rules[grammar_->states[item.state].rule];
    if (!rule.required && item.calls + horizon + rule.longest_exit < rule.calls.most) {
      item.calls = std::min<uint64_t>(item.calls, rule.calls.least);
    }
  }
  return intern(std::move(items));
}

// Keeps only the current set and the origins that it leads back to, which all have lower ids.
void Matcher::forget_the_past() {
  const std::map<Items, SetId> old_items = std::exchange(ids_, {});
  const std::vector<Set> old_sets = std::exchange(sets_, {});
  std::vector<bool> needed(current_ + 1);
  needed[kDead] = needed[current_] = true;
  for (SetId id = current_; id > kDead; --id) {
    if (!needed[id]) continue;
    for (const Item& item : *old_sets[id].items) {
      if (item.origin < kOutside) needed[item.origin] = true;
    }
  }

  transitions_.clear();
  masks_.clear();
  size_ = 0;
  std::vector<SetId> renamed(needed.size());
  for (SetId id = 0; id < needed.size(); ++id) {
    if (!needed[id]) continue;
    Items items = *old_sets[id].items;
    for (Item& item : items) {
      if (item.origin < kOutside) item.origin = renamed[item.origin];
    }
    renamed[id] = intern(std::move(items));
  }
  current_ = renamed[current_];
  size_kept_ = size_;
}

}  // namespace isoline::grammar
