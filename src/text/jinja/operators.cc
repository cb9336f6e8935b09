#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"
#include "text/unicode.h"

namespace isoline::text::jinja {
namespace {

int64_t integer_arithmetic(std::string_view name, int64_t a, int64_t b) {
  int64_t result = 0;
  bool overflow = false;
  if (name == "+") {
    overflow = __builtin_add_overflow(a, b, &result);
  } else if (name == "-") {
    overflow = __builtin_sub_overflow(a, b, &result);
  } else if (name == "*") {
    overflow = __builtin_mul_overflow(a, b, &result);
  } else if (name == "**") {
    if (b == 0) return 1;
    const int64_t root = integer_arithmetic(name, a, b / 2);
    return integer_arithmetic("*", integer_arithmetic("*", root, root), b % 2 == 1 ? a : 1);
  } else if (b == -1) {
    return name == "%" ? 0 : integer_arithmetic("-", 0, a);
  } else {
    // Python rounds a quotient down, where C++ rounds it toward zero.
    const int64_t adjust = a % b != 0 && (a < 0) != (b < 0) ? 1 : 0;
    result = name == "%" ? a % b + adjust * b : a / b - adjust;
  }
  if (overflow) fail("{} {} {} does not fit in 64 bits", a, name, b);
  return result;
}

Value arithmetic(std::string_view name, const Value& left, const Value& right) {
  const double a = left.number();
  const double b = right.number();
  if (b == 0 && (name == "/" || name == "//" || name == "%")) fail("division by zero");
  if (name == "/") return a / b;
  if (left.is_integer() && right.is_integer() && (name != "**" || b >= 0)) {
    return integer_arithmetic(name, left.integer(), right.integer());
  }
  if (name == "+") return a + b;
  if (name == "-") return a - b;
  if (name == "*") return a * b;
  if (name == "**") return std::pow(a, b);
  // Python's remainder is exact, and has the divisor's sign.
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return name == "//" ? std::round((a - remainder) / b) : std::copysign(remainder, b);
}

bool is_sequence(const Value& value) { return value.is<std::string>() || value.is<List>(); }

Value concatenate(const Value& left, const Value& right) {
  if (left.is<std::string>()) {
    const std::string& tail = right.string();
    if (left.flavor() == Value::Flavor::kPlain && right.flavor() == Value::Flavor::kPlain) {
      return left.string() + tail;
    }
    return {escape_html(left) + escape_html(right), Value::Flavor::kMarkup};
  }
  if (left.type_name() != right.type_name()) {
    right.unexpected(fmt::format("a {}", left.type_name()));
  }
  List items = left.items();
  items.insert(items.end(), right.as<List>()->begin(), right.as<List>()->end());
  return {std::move(items), left.flavor()};
}

Value repeat(const Value& sequence, int64_t count) {
  if (count <= 0) return sequence.is<List>() ? Value(List(), sequence.flavor()) : Value("");
  const bool is_list = sequence.is<List>();
  const size_t size = is_list ? sequence.length() : sequence.string().size();
  const size_t limit = is_list ? kMaxListItems : kMaxStringBytes;
  if (size > limit / count) fail("{} repetitions are over the size limit of {}", count, limit);
  const Value half = repeat(sequence, count / 2);
  const Value even = concatenate(half, half);
  return count % 2 == 1 ? concatenate(even, sequence) : even;
}

// Python's % on a string, for the plain conversions.
std::string interpolate(std::string_view format, const Value& right) {
  const List values = right.flavor() == Value::Flavor::kTuple ? right.items() : List{right};
  std::string result;
  size_t used = 0;
  for (size_t at = format.find('%'); at != std::string_view::npos; at = format.find('%')) {
    result += format.substr(0, at);
    const std::string_view conversion = format.substr(at, 2);
    format.remove_prefix(at + conversion.size());
    if (conversion == "%%") {
      result += '%';
    } else if (used == values.size()) {
      fail("the format needs more values");
    } else if (conversion == "%s") {
      result += to_str(values[used++]);
    } else if (conversion == "%r") {
      result += to_repr(values[used++]);
    } else if (conversion == "%d") {
      result += to_repr(values[used++].integer());
    } else {
      fail("only %s, %r and %d are supported in a format");
    }
    check_string_size(result.size());
  }
  if (used != values.size()) fail("the format has too many values");
  return result.append(format);
}

bool contains(const Value& container, const Value& item) {
  if (container.is<std::string>()) {
    return container.string().find(item.string()) != std::string::npos;
  }
  if (const auto* dict = container.as<Dict>()) return dict->find(item) != nullptr;
  const List items = container.items();
  const auto found = std::ranges::find(items, item);
  if (found == items.end()) return false;
  if (const auto* generator = container.as<Generator>()) {
    generator->rest->assign(found + 1, items.end());
  }
  return true;
}

}  // namespace

Value apply_operator(std::string_view name, const Value& left, const Value& right) {
  if (name == "==") return left == right;
  if (name == "!=") return !(left == right);
  if (name == "<") return left < right;
  if (name == ">") return right < left;
  if (name == "<=") return left < right || left == right;
  if (name == ">=") return right < left || left == right;
  if (name == "in") return contains(right, left);
  if (name == "~") return to_str(left) + to_str(right);
  if (name == "+" && is_sequence(left)) return concatenate(left, right);
  if (name == "*" && is_sequence(left)) return repeat(left, right.integer());
  if (name == "*" && is_sequence(right)) return repeat(right, left.integer());
  if (name == "%" && left.is<std::string>()) return interpolate(left.string(), right);
  return arithmetic(name, left, right);
}

Value slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!is_sequence(object)) object.unexpected("a string or a list to slice");
  const auto size = static_cast<int64_t>(object.length());
  const int64_t stride = step.is<None>() ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  if (stride == 0) fail("a slice's step cannot be zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const int64_t highest = lowest + size;
  const auto resolve = [&](const Value& bound, int64_t fallback) {
    if (bound.is<None>()) return fallback;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? size : 0), lowest, highest);
  };
  const int64_t first = resolve(start, stride > 0 ? lowest : highest);
  const int64_t end = resolve(stop, stride > 0 ? highest : lowest);
  const auto for_each_index = [&](const auto& visit) {
    for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride) visit(i);
  };

  if (const auto* list = object.as<List>()) {
    List items;
    for_each_index([&](int64_t i) { items.push_back((*list)[i]); });
    return {std::move(items), object.flavor()};
  }
  const std::vector<std::string_view> characters = split_characters(object.string());
  std::string text;
  for_each_index([&](int64_t i) { text += characters[i]; });
  return {std::move(text), object.flavor()};
}

}  // namespace isoline::text::jinja
