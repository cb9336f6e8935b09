#pragma once

#include <string>

#include "text/jinja/value.h"

// What a template can do with values. A failure throws an Error, and the interpreter adds the line.
namespace isoline::text::jinja {

// operators.cc
Value apply_operator(std::string_view name, const Value& left, const Value& right);
Value slice(const Value& object, const Value& start, const Value& stop, const Value& step);

// members.cc. As in Jinja, a.b prefers a method to an item, and a['b'] an item to a method.
Value get_attribute(const Value& object, const std::string& name);
Value get_item(const Value& object, const Value& key);

// filters.cc
Value apply_filter(const std::string& name, const Value& subject, const Arguments& arguments);

// predicates.cc
bool apply_test(const std::string& name, const Value& subject, const Arguments& arguments);

// globals.cc. Null if there is no such function.
const Value* find_global(const std::string& name);

}  // namespace isoline::text::jinja
