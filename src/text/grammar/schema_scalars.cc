#include "text/grammar/schema_scalars.h"

#include <algorithm>

#include "base/json.h"
#include "base/lazy.h"
#include "base/strings.h"
#include "text/grammar/json_numbers.h"
#include "text/grammar/json_strings.h"
#include "text/grammar/regex.h"
#include "text/grammar/regex_parser.h"
#include "text/unicode.h"

namespace isoline::grammar {
namespace {

// Gives a fault in a keyword's value the keyword's place.
template <typename Compile>
auto at(const Place& place, const Compile& compile) {
  try {
    return compile();
  } catch (const InputError& error) {
    if (!error.field().empty()) throw;
    place.reject(error.what());
  }
}

// A pattern such as a host name's may begin with ^(?=.{1,253}$). As a bound on the length that is a
// counter, where as a lookahead it would multiply the states. Returns the pattern without it.
std::string take_length(const Place& place, Bounds& length) {
  const std::string& pattern = place.string();
  Scanner input(pattern);
  if (!input.take("^(?=.") || !input.rest().starts_with('{')) return pattern;
  const std::optional<Bounds> bounds = at(place, [&] { return input.quantifier(); });
  const auto parse = [&] { return parse_regex(pattern, *place.budget); };
  if (!bounds || !(input.take("$)") || input.take(R"(\.?$))")) || at(place, parse).parts.size() > 1)
    return pattern;
  length = {std::max(length.least, bounds->least), std::min(length.most, bounds->most)};
  return fmt::format("^(?=.*$){}", input.rest());
}

std::string decimal(const Json& number) {
  return number.is_number_float() ? as_decimal(number.get<double>()) : to_text(number);
}

std::string decimal_at(const Place& place) {
  if (!place.json->is_number()) place.reject("must be a number");
  return decimal(*place.json);
}

// OpenAPI's int32, uint8 and the like.
void add_width(const std::string& format, NumberRules& rules) {
  const bool is_signed = format.starts_with("int");
  if (!is_signed && !format.starts_with("uint")) return;
  if (format.find_first_not_of("0123456789", is_signed ? 3 : 4) != format.npos) return;
  const unsigned bits = parse_number<unsigned>(format.substr(is_signed ? 3 : 4)).value_or(64);
  const uint64_t most = UINT64_MAX >> (64 - std::clamp(bits, 2U, 64U) + (is_signed ? 1 : 0));
  rules.integer = true;
  rules.limits.push_back({std::to_string(most), true, false});
  rules.limits.push_back({is_signed ? fmt::format("-{}", most + 1) : "0", false, false});
}

}  // namespace

Bounds bounds_of(const Schema& schema, const std::string& what) {
  const auto count = [](const Place& place) {
    if (type_of(*place.json) != kInteger || *place.json < 0) place.reject("must be a count");
    return static_cast<uint32_t>(std::min<double>(place.json->get<double>(), INT32_MAX));
  };
  Bounds bounds;
  for (const Place& place : schema.all("min" + what))
    bounds.least = std::max(bounds.least, count(place));
  for (const Place& place : schema.all("max" + what))
    bounds.most = std::min(bounds.most, count(place));
  if (what != "Length") return bounds;
  for (const Place& pattern : schema.all("pattern")) take_length(pattern, bounds);
  return bounds;
}

Automaton strings_by_pattern(const Schema& schema, Budget& budget) {
  Automaton strings = Automaton::anything();
  for (const Place& place : schema.all("pattern")) {
    Bounds length;
    const std::string pattern = take_length(place, length);
    strings = at(place, [&] {
      return intersect(strings, compile_regex(pattern, Match::kAnywhere, budget), budget);
    });
  }
  return strings;
}

Automaton strings_of(const Schema& schema, Budget& budget) {
  const Automaton by_pattern = strings_by_pattern(schema, budget);
  Automaton strings = by_pattern;
  for (const Place& format : schema.all("format")) {
    const std::optional<std::string> pattern = format_pattern(format.string());
    if (!pattern) continue;
    strings = at(format, [&] {
      return intersect(strings, compile_regex(*pattern, Match::kWhole, budget), budget);
    });
  }
  // zod calls a time without seconds a date-time too, and its pattern says what it means.
  return strings.accepts_any() || schema.all("pattern").empty() ? strings : by_pattern;
}

Automaton numbers_of(const Schema& schema, Budget& budget) {
  NumberRules rules{.integer = (schema.types() & kFraction) == 0};
  for (const Place& part : schema.parts()) {
    for (const bool is_upper : {false, true}) {
      const auto exclusive = part.find(is_upper ? "exclusiveMaximum" : "exclusiveMinimum");
      if (exclusive && !exclusive->json->is_boolean()) {
        rules.limits.push_back({decimal_at(*exclusive), is_upper, true});
      }
      // In draft 4, a true `exclusiveMinimum` modifies `minimum`.
      if (const auto limit = part.find(is_upper ? "maximum" : "minimum")) {
        rules.limits.push_back(
            {decimal_at(*limit), is_upper, exclusive && *exclusive->json == true});
      }
    }
  }
  for (const Place& format : schema.all("format")) add_width(format.string(), rules);
  const std::vector<Place> divisors = schema.all("multipleOf");
  for (const Place& divisor : divisors) rules.multiples_of.push_back(decimal_at(divisor));
  const auto compile = [&] { return json_numbers(rules, budget); };
  return divisors.empty() ? compile() : at(divisors.front(), compile);
}

std::string scalar_keywords(const Schema& schema) {
  std::string text = (schema.types() & kFraction) == 0 ? "whole" : "";
  for (const Place& part : schema.parts()) {
    for (const char* keyword : {"pattern", "format", "minLength", "maxLength", "minimum", "maximum",
                                "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}) {
      if (const auto value = part.find(keyword))
        text += fmt::format(" {}={}", keyword, to_text(*value->json));
    }
    if (!text.ends_with(';')) text += ';';
  }
  return text;
}

std::optional<std::vector<const Json*>> valid_literals(const Schema& schema, Budget& budget) {
  std::optional<std::vector<const Json*>> values = schema.literals(budget);
  if (!values) return values;
  const unsigned types = schema.types();
  const Bounds length = bounds_of(schema, "Length");
  const Lazy<Automaton> strings([&] { return strings_of(schema, budget); });
  const Lazy<Automaton> numbers([&] { return numbers_of(schema, budget); });
  std::erase_if(*values, [&](const Json* value) {
    if ((type_of(*value) & types) == 0) return true;
    if (value->is_number()) return !numbers.get().accepts(decimal(*value));
    if (value->is_string()) {
      const auto& text = value->get_ref<const std::string&>();
      const size_t characters = text::count_characters(text);
      return characters < length.least || characters > length.most || !strings.get().accepts(text);
    }
    if (!value->is_structured()) return false;
    for (const char* keyword :
         {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "properties", "required",
          "additionalProperties", "patternProperties", "propertyNames", "minProperties",
          "maxProperties"}) {
      const std::vector<Place> found = schema.all(keyword);
      if (!found.empty()) found[0].reject("is not supported beside a constant list or object");
    }
    return false;
  });
  return values;
}

}  // namespace isoline::grammar
