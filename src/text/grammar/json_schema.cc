#include "text/grammar/json_schema.h"

#include <algorithm>
#include <deque>

#include "base/json.h"
#include "base/strings.h"
#include "text/grammar/json_strings.h"
#include "text/grammar/regex.h"
#include "text/grammar/schema_proofs.h"
#include "text/grammar/schema_scalars.h"
#include "text/unicode.h"

namespace isoline::grammar {
namespace {

// How one value is written.
struct Form {
  unsigned types = kAnyType;
  Notation notation = Notation::kObject;  // Of an object.
  bool as_python = false;                 // A constant may be True, False or None.
  // It is in an array of unique items, where equal values are best written alike.
  bool is_ordered = false;
  // If set, a string goes without quotes, and must not read as a value of these types.
  std::optional<unsigned> bare_among;

  auto operator<=>(const Form&) const = default;
};

// A member of an object or an array.
struct Entry {
  enum class Presence : uint8_t { kRequired, kOptional, kUnlessEnded };

  RuleId rule;
  Presence presence;
};
using enum Entry::Presence;

constexpr size_t kStepsToFindTypes = 200'000;

unsigned types_read(const Json& schema, const std::string& name, Budget& budget) {
  try {
    Schema whole(Schema::Use::kDescribe);
    whole.add({&schema, "#", &schema, &budget}, budget);
    return possible_property_types(whole, name, budget);
  } catch (const InputError&) {
    return kAnyType;  // A schema that constrains nothing need not be valid.
  }
}

// For a parameter that is read as one of `types` if it can be. One of any type is read as a string.
Form bare_form(unsigned types) {
  if (types == kAnyType) types = kString;
  return {.types = types | kString, .bare_among = types | kString};
}

// The strings that would not be read back as themselves, as a pattern to be found anywhere.
std::string mistakable_among(unsigned types, const ParameterTags& tags) {
  std::string pattern = fmt::format("{}|\n{}", trim(tags.value_close), tags.key_open);
  for (const auto& [type, opening] : {std::pair<unsigned, const char*>(kNull, R"(null\s*$)"),
                                      {kBoolean, R"(([tT]rue|[fF]alse)\s*$)"},
                                      {kInteger | kFraction, R"([-+.\deE]+\s*$)"},
                                      {kArray, R"(\[)"},
                                      {kObject, R"(\{)"}}) {
    if ((types & type) != 0) pattern += fmt::format(R"(|^\s*{})", opening);
  }
  return pattern;
}

std::string gemma_key(const std::string& key) {
  const bool is_plain =
      !key.empty() && trim(key) == key && key.find_first_of(":,{}[]<\"\n") == key.npos;
  return is_plain ? key : fmt::format("{0}{1}{0}", kGemmaQuote, key);
}

class SchemaCompiler {
 public:
  SchemaCompiler(Builder& builder, const Json& document, const JsonStyle& style, bool is_gemma)
      : builder_(builder),
        budget_(builder.budget()),
        strings_(builder),
        document_(document),
        style_(style),
        is_gemma_(is_gemma) {
    padding_ = style.whitespace && !is_gemma ? whitespace(*style.whitespace) : builder_.literal("");
    const RuleId gap = style.whitespace || is_gemma ? padding_ : builder_.literal(" ");
    comma_ = builder_.sequence({builder_.literal(","), gap});
    colon_ = builder_.sequence({builder_.literal(":"), gap});
  }

  RuleId run(const Schema& schema, const Form& form) {
    is_union_ = schema.open_union().has_value();
    const RuleId root = rule_for(schema, form);
    for (; !pending_.empty(); pending_.pop_front()) {
      const Task& task = pending_.front();
      for (const RuleId branch : branches(task.schema, task.form)) {
        builder_.add_branch(task.rule, branch);
      }
    }
    return root;
  }

 private:
  struct Task {
    Schema schema;
    Form form;
    RuleId rule;
  };

  // The rule is filled in later, so schemas may refer to themselves, and to any depth.
  RuleId rule_for(const Schema& schema, const Form& form) {
    // Which branch of a `oneOf` was taken does not always show in the identity.
    if (schema.rivals().empty()) {
      const auto known = rules_.find({schema.identity(), form});
      if (known != rules_.end()) return known->second;
    }
    pending_.push_back({schema, form, builder_.add_rule()});
    if (schema.rivals().empty()) rules_[{schema.identity(), form}] = pending_.back().rule;
    return pending_.back().rule;
  }

  std::vector<RuleId> branches(const Schema& schema, const Form& form) {
    std::vector<RuleId> rules;
    const unsigned types = schema.types() & form.types;
    if (types == 0) return rules;
    if (const std::optional<Place> options = schema.open_union()) {
      const bool has_rivals = needs_proof_by_pairs(schema, *options, budget_);
      for (size_t i = 0; i < options->json->size(); ++i) {
        Schema branch = schema.with_branch(*options, i, budget_);
        if (has_rivals) branch.add_rivals(*options, i);
        rules.push_back(rule_for(branch, form));
      }
      return rules;
    }
    const ExtraKeys extra = rule_out_rivals(schema, budget_);
    if (const auto values = valid_literals(schema, budget_)) return {literals(*values, form)};

    if ((types & kNull) != 0) rules.push_back(constant(nullptr, form));
    if ((types & kBoolean) != 0)
      rules.push_back(builder_.choice({constant(true, form), constant(false, form)}));
    if ((types & kInteger) != 0) rules.push_back(number(schema));
    if ((types & kString) != 0) rules.push_back(string(schema, form));
    if ((types & kArray) != 0) rules.push_back(array(schema, form));
    if ((types & kObject) != 0) rules.push_back(object(schema, form, extra));
    return rules;
  }

  std::vector<std::string> spellings(const Json& value, const Form& form) const {
    if (is_gemma_ && to_text(value).find(R"(<|\"|>)") != std::string::npos) return {};
    if (is_gemma_) return {to_gemma_notation(value)};
    if (!form.as_python || !(value.is_null() || value.is_boolean())) return {to_text(value)};
    return {to_text(value), value.is_null() ? "None" : (value == true ? "True" : "False")};
  }

  RuleId constant(const Json& value, const Form& form) {
    std::vector<RuleId> rules;
    for (const std::string& text : spellings(value, form)) rules.push_back(builder_.literal(text));
    return builder_.choice(rules);
  }

  RuleId literals(const std::vector<const Json*>& values, const Form& form) {
    if (form.notation != Notation::kObject)
      reject("has constant arguments, which this tool format cannot spell");
    std::vector<std::string> texts;
    std::vector<std::string> bare;
    std::set<nlohmann::json> seen;
    for (const Json* value : values) {
      if ((type_of(*value) & form.types) == 0) continue;
      if (form.is_ordered && !seen.insert(nlohmann::json(*value)).second) continue;
      if (form.bare_among && value->is_string()) {
        bare.push_back(*value);
      } else {
        std::ranges::move(spellings(*value, form), std::back_inserter(texts));
      }
    }
    const RuleId rule = builder_.text(Automaton::one_of(texts, budget_));
    if (bare.empty()) return rule;
    std::erase_if(
        bare, [&](const std::string& text) { return mistakable(*form.bare_among).accepts(text); });
    return builder_.choice({rule, builder_.text(Automaton::one_of(bare, budget_))});
  }

  RuleId number(const Schema& schema) {
    return builder_.shared("number " + scalar_keywords(schema),
                           [&] { return builder_.text(numbers_of(schema, budget_)); });
  }

  RuleId string(const Schema& schema, const Form& form) {
    if (style_.strings != nullptr) {
      const bool is_json = !form.bare_among && !is_gemma_;
      const RuleId quote =
          builder_.literal(is_json ? "\"" : std::string(is_gemma_ ? kGemmaQuote : ""));
      return builder_.sequence({quote, builder_.embed(*style_.strings, is_json), quote});
    }
    const std::string key = fmt::format("string {} {} {}", is_gemma_, form.bare_among.value_or(0),
                                        scalar_keywords(schema));
    return builder_.shared(key, [&] {
      const Automaton texts = strings_of(schema, budget_);
      const Bounds length = bounds_of(schema, "Length");
      if (is_gemma_) return gemma_string(texts, length);
      if (!form.bare_among) return strings_.quoted(texts, length);
      return builder_.text(subtract(texts, mistakable(*form.bare_among), budget_), length);
    });
  }

  RuleId gemma_string(const Automaton& texts, Bounds length) {
    const std::string quote(kGemmaQuote);
    const RuleId text =
        builder_.text(subtract(texts, containing({&quote, 1}, budget_), budget_), length);
    return builder_.sequence({builder_.literal(quote), text, builder_.literal(quote)});
  }

  const Automaton& mistakable(unsigned among) {
    if (!mistakable_.contains(among))
      mistakable_[among] =
          compile_regex(mistakable_among(among, style_.tags), Match::kAnywhere, budget_);
    return mistakable_[among];
  }

  RuleId array(const Schema& schema, const Form& outer) {
    Bounds count = bounds_of(schema, "Items");
    const size_t prefix = schema.prefix_size();
    const Schema rest = schema.item(prefix, budget_);
    const bool is_unique = std::ranges::any_of(
        schema.all("uniqueItems"), [](const Place& unique) { return *unique.json == true; });
    if (is_unique && is_gemma_)
      schema.all("uniqueItems")[0].reject("cannot be enforced in this tool format");
    if (const auto choices = is_unique ? rest.literals(budget_) : std::nullopt)
      count.most = static_cast<uint32_t>(std::min<size_t>(count.most, prefix + choices->size()));

    const Form form{.is_ordered = outer.is_ordered || is_unique};
    std::vector<Entry> entries;
    for (size_t i = 0; i < prefix; ++i) {
      entries.push_back(
          {rule_for(schema.item(i, budget_), form), i < count.least ? kRequired : kUnlessEnded});
    }
    // A count alone would hide that a list which must hold itself can never end.
    if (count.least > prefix) entries.push_back({rule_for(rest, form), kRequired});
    const RuleId items = list(entries, {rule_for(rest, form)}, count, padding_, comma_);
    if (is_unique) builder_.make_unique(items);
    return bracketed("[", items, "]");
  }

  RuleId object(const Schema& schema, const Form& form, const ExtraKeys& extra) {
    const std::vector<std::string> names = schema.property_names();
    std::set<std::string> required = schema.required_names();
    required.insert(extra.required.begin(), extra.required.end());
    Schema key_schema;
    for (const Place& place : schema.all("propertyNames")) key_schema.add(place, budget_);
    Keys keys = allowed_keys(key_schema);
    for (const std::string& name : extra.forbidden)
      keys.texts = subtract(keys.texts, Automaton::one_of({&name, 1}, budget_), budget_);
    std::vector<Entry> entries;
    for (const std::string& name : names) {
      const RuleId rule = named_member(name, schema.property(name, budget_), form);
      entries.push_back({keys.allow(name) ? rule : builder_.choice({}),
                         required.contains(name) ? kRequired : kOptional});
    }
    const std::vector<RuleId> others = other_members(schema, names, keys, form);
    const Bounds count = bounds_of(schema, "Properties");
    const bool is_json = form.notation == Notation::kObject;
    const bool counts_others = !others.empty() && count.least > required.size() + 1;
    if (counts_others && (!is_json || is_gemma_))
      schema.all("minProperties")[0].reject("cannot be enforced in this tool format");

    const RuleId first = is_json ? padding_ : builder_.literal("");
    const RuleId later = form.notation == Notation::kParameters ? first : comma_;
    const bool is_counted =
        count.least > required.size() || count.most < (others.empty() ? names.size() : kUnbounded);
    const bool is_ordered = !style_.any_order || form.is_ordered || is_counted ||
                            entries.size() > Builder::kMaxUnordered;
    const RuleId members = is_ordered ? list(entries, others, count, first, later)
                                      : builder_.unordered(counted(entries, others), first, later);
    if (counts_others) builder_.make_unique(members);
    return is_json ? bracketed("{", members, "}") : members;
  }

  static std::vector<Builder::Member> counted(const std::vector<Entry>& entries,
                                              const std::vector<RuleId>& others) {
    using enum Builder::Member::Count;
    std::vector<Builder::Member> members;
    members.reserve(entries.size() + others.size());
    for (const Entry& entry : entries)
      members.push_back({entry.rule, entry.presence == kRequired ? kOnce : kAtMostOnce});
    for (const RuleId other : others) members.push_back({other, kAny});
    return members;
  }

  struct Keys {
    Automaton texts;
    Bounds length;

    bool allow(const std::string& name) const {
      const size_t characters = text::count_characters(name);
      return characters >= length.least && characters <= length.most && texts.accepts(name);
    }
  };

  Keys allowed_keys(const Schema& names, size_t depth = 0) {
    if (const auto options = names.open_union()) {
      const bool is_exclusive = needs_proof_by_pairs(names, *options, budget_);
      Automaton refused = Automaton::anything();
      for (size_t i = 0; i < options->json->size(); ++i) {
        if (is_exclusive || depth == kMaxNesting) options->reject("is not supported for keys");
        Keys branch = allowed_keys(names.with_branch(*options, i, budget_), depth + 1);
        if (branch.length.most != kUnbounded)
          options->reject("is not supported for keys with a maxLength");
        refused = subtract(refused, at_least(branch.texts, branch.length.least, budget_), budget_);
      }
      return {complement(std::move(refused))};
    }
    if ((names.types() & kString) == 0) return {Automaton::one_of({}, budget_)};
    const auto values = valid_literals(names, budget_);
    if (!values) return {strings_of(names, budget_), bounds_of(names, "Length")};
    std::vector<std::string> texts;
    for (const Json* value : *values) {
      if (value->is_string()) texts.push_back(*value);
    }
    return {Automaton::one_of(texts, budget_)};
  }

  // The members that are not named. Each key matches one pattern, or none.
  std::vector<RuleId> other_members(const Schema& schema, const std::vector<std::string>& names,
                                    const Keys& keys, const Form& form) {
    const bool as_parameters = form.notation == Notation::kParameters;
    // In a union, another branch could change the type that such a parameter is read as.
    if (!invites_other_keys(schema) || (as_parameters && is_union_)) return {};
    const std::set<std::string> patterns = key_patterns(schema);
    Automaton unnamed = subtract(keys.texts, Automaton::one_of(names, budget_), budget_);
    const bool are_quoted = form.notation == Notation::kObject && !is_gemma_;
    if (!are_quoted) {
      const std::string unspellable =
          as_parameters ? fmt::format(R"([{}\n]|^\s|\s$)", style_.tags.not_in_keys)
                        : R"([^\w.-]|^$|^.{65})";
      unnamed = subtract(unnamed, compile_regex(unspellable, Match::kAnywhere, budget_), budget_);
    }

    std::vector<RuleId> members;
    const auto add = [&](const std::string* matched) {
      Automaton texts = unnamed;
      for (const std::string& pattern : patterns) {
        Automaton matching = compile_regex(pattern, Match::kAnywhere, budget_);
        texts = intersect(texts, &pattern == matched ? matching : complement(matching), budget_);
      }
      const Schema value = schema.unnamed_property(matched, budget_);
      const RuleId key =
          are_quoted ? strings_.quoted(texts, keys.length) : builder_.text(texts, keys.length);
      members.push_back(as_parameters ? parameter(key, value, possible_types(value, budget_))
                                      : member(key, value, form));
    };
    for (const std::string& pattern : patterns) add(&pattern);
    if (patterns.empty() || !schema.all("additionalProperties").empty()) add(nullptr);
    return members;
  }

  RuleId member(RuleId key, const Schema& value, const Form& object) {
    const bool as_python = object.notation == Notation::kKeywords;
    return builder_.sequence(
        {key, as_python ? builder_.literal("=") : colon_,
         rule_for(value, {.as_python = as_python, .is_ordered = object.is_ordered})});
  }

  RuleId named_member(const std::string& name, const Schema& value, const Form& object) {
    if (object.notation == Notation::kObject)
      return member(builder_.literal(is_gemma_ ? gemma_key(name) : to_text(name)), value, object);
    const bool as_python = object.notation == Notation::kKeywords;
    if (name.find_first_of(as_python ? kNotInKeywords : style_.tags.not_in_keys) != name.npos ||
        trim(name) != name || (as_python && (name.empty() || name.size() > kMaxKeywordBytes))) {
      reject("has the property '{:.40}', which this tool format cannot spell", name);
    }
    if (as_python) return member(builder_.literal(name), value, object);
    // The reader knows the whole schema, and not which of its branches was taken.
    Budget own(kStepsToFindTypes);
    const unsigned types = types_read(document_, name, own);
    budget_.spend(own.spent());
    return parameter(builder_.literal(name), value, types);
  }

  RuleId parameter(RuleId key, const Schema& value, unsigned read_as) {
    const auto tag = [&](std::string_view text) { return builder_.literal(std::string(text)); };
    return builder_.sequence({tag(style_.tags.key_open), key, tag(style_.tags.value_open),
                              rule_for(value, bare_form(read_as)), tag(style_.tags.value_close)});
  }

  // The entries in order, and then any number of `others`. Each is one call, so they are counted.
  RuleId list(const std::vector<Entry>& entries, const std::vector<RuleId>& others, Bounds count,
              RuleId before_first, RuleId before_later) {
    const RuleId rule = builder_.add_rule(count);
    StateId empty = builder_.start_of(rule);
    StateId begun = builder_.add_state(rule);
    const auto add_calls = [&](RuleId entry, StateId to) {
      builder_.add_call(empty, builder_.sequence({before_first, entry}), to);
      builder_.add_call(begun, builder_.sequence({before_later, entry}), to);
    };
    for (const Entry& entry : entries) {
      const StateId still_empty = builder_.add_state(rule);
      const StateId next = builder_.add_state(rule);
      add_calls(entry.rule, next);
      for (const auto& [from, to] : {std::pair(empty, still_empty), {begun, next}}) {
        if (entry.presence == kOptional) builder_.add_skip(from, to);
        if (entry.presence == kUnlessEnded) builder_.accept_at(from);
      }
      empty = still_empty;
      begun = next;
    }
    for (const RuleId other : others) add_calls(other, begun);
    if (count.least == 0) builder_.accept_at(empty);
    builder_.accept_at(begun);
    return rule;
  }

  RuleId bracketed(const char* opening, RuleId inside, const char* closing) {
    return builder_.sequence(
        {builder_.literal(opening), inside, padding_, builder_.literal(closing)});
  }

  // A pattern such as \s* also matches what JSON does not take for white space.
  RuleId whitespace(const std::string& pattern) {
    return builder_.shared("whitespace " + pattern, [&] {
      return builder_.text(intersect(compile_regex(pattern, Match::kWhole, budget_),
                                     compile_regex("[ \t\r\n]*", Match::kWhole, budget_), budget_));
    });
  }

  Builder& builder_;
  Budget& budget_;
  JsonStrings strings_;
  const Json& document_;
  const JsonStyle& style_;
  bool is_gemma_;
  bool is_union_ = false;  // At the top.
  RuleId padding_;
  RuleId comma_;
  RuleId colon_;
  std::map<std::pair<Schema::Identity, Form>, RuleId> rules_;
  std::deque<Task> pending_;
  std::map<unsigned, Automaton> mistakable_;
};

}  // namespace

RuleId add_json_schema(Builder& builder, const Json& schema, const JsonStyle& style,
                       Notation notation) {
  Schema whole;
  whole.add({&schema, "#", &schema, &builder.budget()}, builder.budget());
  const bool has_braces = notation == Notation::kValue || notation == Notation::kGemma;
  return SchemaCompiler(builder, schema, style, notation == Notation::kGemma)
      .run(whole, {.types = notation == Notation::kValue ? kAnyType : kObject,
                   .notation = has_braces ? Notation::kObject : notation});
}

std::string to_gemma_notation(const Json& value) {
  if (value.is_string()) return fmt::format("{0}{1}{0}", kGemmaQuote, value.get<std::string>());
  if (!value.is_structured()) return to_text(value);
  std::string members;
  for (const auto& [key, member] : value.items()) {
    members +=
        fmt::format("{}{}{}", members.empty() ? "" : ",",
                    value.is_object() ? gemma_key(key) + ":" : "", to_gemma_notation(member));
  }
  return value.is_object() ? "{" + members + "}" : "[" + members + "]";
}

unsigned property_types(const Json& schema, const std::string& name) {
  Budget budget(kStepsToFindTypes);
  return types_read(schema, name, budget);
}

}  // namespace isoline::grammar
