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
  bool as_parameters = false;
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
std::string mistakable_among(unsigned types) {
  std::string pattern = "</parameter>|\n<parameter=";
  for (const auto& [type, opening] : {std::pair<unsigned, const char*>(kNull, R"(null\s*$)"),
                                      {kBoolean, R"(([tT]rue|[fF]alse)\s*$)"},
                                      {kInteger | kFraction, R"([-+.\deE]+\s*$)"},
                                      {kArray, R"(\[)"},
                                      {kObject, R"(\{)"}}) {
    if ((types & type) != 0) pattern += fmt::format(R"(|^\s*{})", opening);
  }
  return pattern;
}

class SchemaCompiler {
 public:
  SchemaCompiler(Builder& builder, const Json& document, const JsonStyle& style)
      : builder_(builder), budget_(builder.budget()), strings_(builder), document_(document) {
    padding_ = style.whitespace ? whitespace(*style.whitespace) : builder_.literal("");
    const RuleId gap = style.whitespace ? padding_ : builder_.literal(" ");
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
  RuleId rule_for(const Schema& schema, const Form& form = {}) {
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
    check_no_rival_matches(schema, budget_);
    if (const auto values = valid_literals(schema, budget_)) return {literals(*values, form)};

    if ((types & kNull) != 0) rules.push_back(builder_.literal("null"));
    if ((types & kBoolean) != 0)
      rules.push_back(builder_.choice({builder_.literal("true"), builder_.literal("false")}));
    if ((types & kInteger) != 0) rules.push_back(number(schema));
    if ((types & kString) != 0) rules.push_back(string(schema, form));
    if ((types & kArray) != 0) rules.push_back(array(schema));
    if ((types & kObject) != 0) rules.push_back(object(schema, form.as_parameters));
    return rules;
  }

  RuleId literals(const std::vector<const Json*>& values, const Form& form) {
    if (form.as_parameters) reject("has constant arguments, which this tool format cannot spell");
    std::vector<std::string> texts;
    std::vector<std::string> bare;
    for (const Json* value : values) {
      if ((type_of(*value) & form.types) == 0) continue;
      form.bare_among && value->is_string() ? bare.push_back(*value)
                                            : texts.push_back(to_text(*value));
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
    const std::string key =
        fmt::format("string {} {}", form.bare_among.value_or(0), scalar_keywords(schema));
    return builder_.shared(key, [&] {
      const Automaton texts = strings_of(schema, budget_);
      const Bounds length = bounds_of(schema, "Length");
      if (!form.bare_among) return strings_.quoted(texts, length);
      return builder_.text(subtract(texts, mistakable(*form.bare_among), budget_), length);
    });
  }

  const Automaton& mistakable(unsigned among) {
    if (!mistakable_.contains(among))
      mistakable_[among] = compile_regex(mistakable_among(among), Match::kAnywhere, budget_);
    return mistakable_[among];
  }

  RuleId array(const Schema& schema) {
    const Bounds count = bounds_of(schema, "Items");
    const size_t prefix = schema.prefix_size();
    const Schema rest = schema.item(prefix, budget_);
    std::vector<Entry> entries;
    for (const Place& unique : schema.all("uniqueItems")) {
      if (*unique.json != true || count.most <= 1) continue;
      // Choices that come in the schema's order cannot repeat.
      const auto choices = valid_literals(rest, budget_);
      if (!choices || prefix > 0 || rest.open_union()) {
        unique.reject("is supported only for items from an enum");
      }
      std::set<Json> seen;
      for (const Json* value : *choices) {
        // Equal objects may list their keys in different orders.
        if (value->is_structured()) unique.reject("is not supported for constant lists or objects");
        if (seen.insert(*value).second)
          entries.push_back({builder_.literal(to_text(*value)), kOptional});
      }
      return bracketed("[", list(entries, {}, count, padding_, comma_), "]");
    }
    for (size_t i = 0; i < prefix; ++i) {
      entries.push_back(
          {rule_for(schema.item(i, budget_)), i < count.least ? kRequired : kUnlessEnded});
    }
    // A count alone would hide that a list which must hold itself can never end.
    if (count.least > prefix) entries.push_back({rule_for(rest), kRequired});
    return bracketed("[", list(entries, {rule_for(rest)}, count, padding_, comma_), "]");
  }

  RuleId object(const Schema& schema, bool as_parameters) {
    const std::vector<std::string> names = schema.property_names();
    const std::set<std::string> required = schema.required_names();
    const Keys keys = allowed_keys(schema);
    std::vector<Entry> entries;
    for (const std::string& name : names) {
      const Schema value = schema.property(name, budget_);
      const RuleId rule = as_parameters ? named_parameter(name, value)
                                        : member(builder_.literal(to_text(name)), value);
      entries.push_back({keys.allow(name) ? rule : builder_.choice({}),
                         required.contains(name) ? kRequired : kOptional});
    }

    const std::vector<RuleId> others = other_members(schema, names, keys, as_parameters);
    const Bounds count = bounds_of(schema, "Properties");
    if (!others.empty() && count.least > required.size() + 1) {
      schema.all("minProperties")[0].reject("cannot be enforced on keys that could repeat");
    }
    if (!as_parameters) return bracketed("{", list(entries, others, count, padding_, comma_), "}");
    return list(entries, others, count, builder_.literal(""), builder_.literal(""));
  }

  struct Keys {
    Automaton texts;
    Bounds length;

    bool allow(const std::string& name) const {
      const size_t characters = text::count_characters(name);
      return characters >= length.least && characters <= length.most && texts.accepts(name);
    }
  };

  Keys allowed_keys(const Schema& schema) {
    Schema names;
    for (const Place& place : schema.all("propertyNames")) names.add(place, budget_);
    if (const auto options = names.open_union()) options->reject("is not supported for keys");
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
                                    const Keys& keys, bool as_parameters) {
    // In a union, another branch could change the type that such a parameter is read as.
    if (!invites_other_keys(schema) || (as_parameters && is_union_)) return {};
    const std::set<std::string> patterns = key_patterns(schema);
    Automaton unnamed = subtract(keys.texts, Automaton::one_of(names, budget_), budget_);
    if (as_parameters)
      unnamed =
          subtract(unnamed, compile_regex(R"([>\n]|^\s|\s$)", Match::kAnywhere, budget_), budget_);

    std::vector<RuleId> members;
    const auto add = [&](const std::string* matched) {
      Automaton texts = unnamed;
      for (const std::string& pattern : patterns) {
        Automaton matching = compile_regex(pattern, Match::kAnywhere, budget_);
        texts = intersect(texts, &pattern == matched ? matching : complement(matching), budget_);
      }
      const Schema value = schema.unnamed_property(matched, budget_);
      members.push_back(as_parameters ? parameter(builder_.text(texts, keys.length), value,
                                                  possible_types(value, budget_))
                                      : member(strings_.quoted(texts, keys.length), value));
    };
    for (const std::string& pattern : patterns) add(&pattern);
    if (patterns.empty() || !schema.all("additionalProperties").empty()) add(nullptr);
    return members;
  }

  RuleId member(RuleId key, const Schema& value) {
    return builder_.sequence({key, colon_, rule_for(value)});
  }

  // The reader knows the whole schema, and not which of its branches was taken.
  RuleId named_parameter(const std::string& name, const Schema& value) {
    if (name.find('>') != std::string::npos || trim(name) != name) {
      reject("has the property '{:.40}', which this tool format cannot spell", name);
    }
    Budget own(kStepsToFindTypes);
    const unsigned types = types_read(document_, name, own);
    budget_.spend(own.spent());
    return parameter(builder_.literal(name), value, types);
  }

  RuleId parameter(RuleId key, const Schema& value, unsigned read_as) {
    return builder_.sequence({builder_.literal("<parameter="), key, builder_.literal(">\n"),
                              rule_for(value, bare_form(read_as)),
                              builder_.literal("\n</parameter>\n")});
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
  return SchemaCompiler(builder, schema, style)
      .run(whole, {.types = notation == Notation::kValue ? kAnyType : kObject,
                   .as_parameters = notation == Notation::kParameters});
}

unsigned property_types(const Json& schema, const std::string& name) {
  Budget budget(kStepsToFindTypes);
  return types_read(schema, name, budget);
}

}  // namespace isoline::grammar
