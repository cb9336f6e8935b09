#include "text/grammar/unique_items.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"

namespace isoline::grammar {
namespace {

// This kind of JSON compares numbers by value, and objects whatever the order of their keys.
nlohmann::json comparable(const std::string& text) {
  try {
    return parse_json(text, "an item");
  } catch (const InputError&) {
    return text;
  }
}

}  // namespace

struct UniqueItems::Items {
  std::set<std::string> texts;
  std::set<nlohmann::json> values;
};

bool UniqueItems::Array::holds(const std::string& text) const {
  if (settled->values.empty() && recent.empty()) return false;
  const nlohmann::json value = comparable(text);
  return settled->values.contains(value) || std::ranges::count(recent, value, comparable) > 0;
}

bool UniqueItems::Array::end_item() {
  if (holds(item)) return false;
  recent.push_back(std::exchange(item, {}));
  is_due = false;
  return true;
}

bool UniqueItems::read(char byte) {
  const bool is_closer = byte == ']' || byte == '}';
  const bool closes = is_closer && in_array() && arrays_.back().scanner.is_closed();
  for (Array& array : arrays_) {
    const bool is_space = is_ascii_space(byte) && !array.scanner.in_string();
    if (array.scanner.is_closed() && (is_space || byte == ',' || is_closer)) {
      if (!array.item.empty() && !array.end_item()) return false;
      array.is_due = array.is_due || byte == ',';
    } else if (array.is_object && !array.is_due) {
      array.scanner.read(byte);
    } else if (!is_space) {
      array.item += byte;
      array.scanner.read(byte);
      if ((byte == '"' || is_closer) && array.scanner.is_closed() && !array.end_item())
        return false;
    }
  }
  if (closes) arrays_.pop_back();
  return true;
}

void UniqueItems::open_array(bool is_object) {
  arrays_.push_back({std::make_shared<Items>(), is_object});
}

bool UniqueItems::may_repeat() const {
  return std::ranges::any_of(arrays_, [](const Array& array) {
    if (!array.is_due) return false;
    const auto begins = [&](const std::string& text) { return text.starts_with(array.item); };
    const auto next = array.settled->texts.lower_bound(array.item);
    if ((next != array.settled->texts.end() && begins(*next)) ||
        std::ranges::any_of(array.recent, begins)) {
      return true;
    }
    // Such as 1.0 after 1, the sign of -0, or an exponent, which has few digits to differ by.
    if (array.item.substr(0, 1).find_first_of("-0123456789") != 0) return false;
    if (array.item.find_first_of("eE") != std::string::npos) return true;
    const std::string number = array.item.substr(0, array.item.find_last_not_of("+-.eE") + 1);
    return array.holds(number.empty() ? "0" : number);
  });
}

std::string_view UniqueItems::item() const {
  return in_array() ? std::string_view(arrays_.front().item) : std::string_view();
}

void UniqueItems::settle() {
  for (Array& array : arrays_) {
    for (std::string& text : std::exchange(array.recent, {})) {
      array.settled->values.insert(comparable(text));
      array.settled->texts.insert(std::move(text));
    }
  }
}

}  // namespace isoline::grammar
