#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"
#include "text/unicode.h"

// Jinja's tests: the names that follow `is`.
namespace isoline::text::jinja {
namespace {

template <typename... Types>
bool is_any(const Value& value) {
  return (value.is<Types>() || ...);
}

bool leaves(const Value& value, const Value& divisor, int64_t remainder) {
  return apply_operator("%", value, divisor) == Value(remainder);
}

template <auto kSame, auto kOther>
bool is_in_case(const Value& value) {
  const std::string text = to_str(value);
  return kSame(text) == text && kOther(text) != text;
}

// Python's `is`. Whether two equal strings or numbers are one object is Python's own affair.
bool is_same(const Value& a, const Value& b) {
  if (a.is<List>() || a.is<Dict>()) {
    return a.as<List>() == b.as<List>() && a.as<Dict>() == b.as<Dict>();
  }
  return !a.is<Undefined>() && a.type_name() == b.type_name() && a == b;
}

}  // namespace

bool apply_test(const std::string& name, const Value& subject, const Arguments& arguments) {
  static const std::map<std::string, bool (*)(const Value&)> kProperties{
      {"defined", [](const Value& x) { return !x.is<Undefined>(); }},
      {"undefined", is_any<Undefined>},
      {"none", is_any<None>},
      {"boolean", is_any<bool>},
      {"true", [](const Value& x) { return is_same(x, true); }},
      {"false", [](const Value& x) { return is_same(x, false); }},
      {"integer", is_any<int64_t>},
      {"float", is_any<double>},
      {"number", is_any<bool, int64_t, double>},
      {"string", is_any<std::string>},
      {"mapping", is_any<Dict>},
      {"iterable", is_any<std::string, List, Dict, Generator, Undefined>},
      {"sequence", is_any<std::string, List, Dict, Undefined>},
      {"callable", is_any<Function, Undefined>},
      {"even", [](const Value& x) { return leaves(x, int64_t{2}, 0); }},
      {"odd", [](const Value& x) { return leaves(x, int64_t{2}, 1); }},
      {"lower", is_in_case<to_lower, to_upper>},
      {"upper", is_in_case<to_upper, to_lower>},
  };
  static const std::map<std::string, std::string_view> kComparisons{
      {"==", "=="},      {"eq", "=="},         {"equalto", "=="}, {"!=", "!="},
      {"ne", "!="},      {"in", "in"},         {"<", "<"},        {"lt", "<"},
      {"lessthan", "<"}, {"<=", "<="},         {"le", "<="},      {">", ">"},
      {"gt", ">"},       {"greaterthan", ">"}, {">=", ">="},      {"ge", ">="},
  };
  if (kProperties.contains(name)) {
    arguments.allow({});
    return kProperties.at(name)(subject);
  }
  if (kComparisons.contains(name)) {
    return apply_operator(kComparisons.at(name), subject, arguments.require(0, "other")).truthy();
  }
  if (name == "sameas") return is_same(subject, arguments.require(0, "other"));
  if (name == "divisibleby") return leaves(subject, arguments.require(0, "num"), 0);
  fail("the test '{}' is not supported", name);
}

}  // namespace isoline::text::jinja
