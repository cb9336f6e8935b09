#pragma once

#include <array>
#include <map>
#include <memory>
#include <unordered_map>

#include "text/grammar/budget.h"
#include "text/grammar/grammar.h"
#include "text/grammar/token_trie.h"
#include "text/grammar/unique_items.h"

namespace isoline::grammar {

inline constexpr size_t kStepsPerToken = 1'000'000;

// Follows one text through a grammar, and tells which tokens may come next.
//
// It is an Earley parser whose sets are interned: equal sets are one, so they are the states of a
// deterministic automaton that is built as far as it is used. Nothing is compiled ahead, a byte
// usually costs one table lookup, and a set's mask is computed once however often the set recurs.
//
// Each call throws an InputError if it would take more than kStepsPerToken.
class Matcher {
 public:
  using Mask = std::vector<uint64_t>;  // A bit for each token.

  explicit Matcher(std::shared_ptr<const Grammar> grammar);

  // In a hurry, a call that would take long throws TooSlow instead. It may be repeated later.
  void hurry(bool is_hurried) { is_hurried_ = is_hurried; }

  // Returns false, and stays where it is, if no match goes on with these bytes.
  bool advance(std::string_view bytes);
  bool can_end() const { return sets_[current_].can_end; }
  bool can_continue() const { return sets_[current_].can_continue; }

  // Valid until the next call. The trie must be the same each time.
  const Mask& allowed_tokens(const TokenTrie& trie);

 private:
  using SetId = uint32_t;

  // A rule in progress.
  struct Item {
    StateId state;
    SetId origin;      // The set of its callers.
    uint64_t calls;    // Their number; or, if the rule has `required` ones, their bits.
    RuleId called_as;  // Its own rule, or the one whose place it took by a tail call.

    auto operator<=>(const Item&) const = default;
  };
  using Items = std::vector<Item>;

  struct Set {
    const Items* items;
    bool can_end;
    bool can_continue;
    bool opens_unique_array;
  };

  // A place in a text.
  struct Position {
    SetId set;
    UniqueItems unique;
  };

  SetId step(SetId from, uint8_t byte) {
    const SetId known = transitions_[size_t{from} * classes_ + class_of_[byte]];
    return known != kUnknown ? known : find_transition(from, byte);
  }

  void renew_budget();
  const Mask& grammatical_tokens(const TokenTrie& trie);

  // In matcher_unique.cc.
  bool move_on(Position& position, std::string_view bytes);
  bool can_avoid_repeat(const Position& start);
  void forbid_repeats(const TokenTrie& trie, Mask& mask);

  SetId after_plain_character(SetId from);
  std::optional<size_t> plain_characters_allowed(SetId from);
  SetId find_transition(SetId from, uint8_t byte);
  void name_origins(Items& moved, const Items& from);
  Items close(Items pending);
  Items resumed_by(const Item& complete);
  std::optional<Item> after_call(Item caller, const Grammar::Call& call) const;
  bool is_complete(const Item& item) const;
  bool is_finished(const Item& item) const;
  SetId intern(Items items);
  SetId with_distant_counts_reset(size_t horizon);
  void forget_the_past();

  static constexpr SetId kDead = 0;
  static constexpr SetId kUnknown = UINT32_MAX;
  static constexpr SetId kHere = UINT32_MAX - 1;     // As an origin: the set that holds the item.
  static constexpr SetId kOutside = UINT32_MAX - 2;  // The origin of the root.

  std::shared_ptr<const Grammar> grammar_;
  std::array<uint8_t, 256> class_of_{};  // Bytes that no edge tells apart share a class.
  size_t classes_ = 0;
  Budget budget_{kStepsPerToken};
  bool is_hurried_ = false;

  std::map<Items, SetId> ids_;
  std::vector<Set> sets_;
  std::vector<SetId> transitions_;  // By set and class.
  std::unordered_map<SetId, Mask> masks_;
  size_t size_ = 0;  // Of all sets, in items and transitions.
  size_t size_kept_ = 0;
  SetId current_ = kDead;

  bool has_unique_arrays_ = false;
  UniqueItems unique_;
  Mask unique_mask_;
};

}  // namespace isoline::grammar
