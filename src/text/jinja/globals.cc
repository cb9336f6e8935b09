#include <array>
#include <clocale>
#include <ctime>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"

namespace isoline::text::jinja {
namespace {

constexpr size_t kMaxRange = 100'000;  // As in Jinja's sandbox.

Value range(const Arguments& arguments) {
  arguments.allow({"start", "stop", "step"});
  const bool from_zero = arguments.positional.size() == 1;
  const int64_t stop = arguments.require(from_zero ? 0 : 1, "stop").integer();
  const int64_t step = arguments.get(2, "step", int64_t{1}).integer();
  if (step == 0) fail("a range's step cannot be zero");
  List items;
  for (int64_t i = from_zero ? 0 : arguments.require(0, "start").integer();
       step > 0 ? i < stop : i > stop;) {
    if (items.size() == kMaxRange) fail("a range has more than {} items", kMaxRange);
    items.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return {std::move(items), Value::Flavor::kView};
}

Dict dict_of(const Arguments& arguments) {
  Dict dict;
  for (const Value& source : arguments.positional) {
    for (const Value& pair : source.is<Dict>() ? source.as<Dict>()->pairs() : source.items()) {
      if (pair.length() != 2) fail("a dict is made of pairs");
      dict.set(get_item(pair, int64_t{0}), get_item(pair, int64_t{1}));
    }
  }
  for (const auto& [name, value] : arguments.named) dict.set(name, value);
  return dict;
}

Value make_namespace(const Arguments& arguments) {
  return Namespace{std::make_shared<Dict>(dict_of(arguments))};
}

Value raise_exception(const Arguments& arguments) {
  throw InputError(to_str(arguments.require(0, "message")));
}

Value strftime_now(const Arguments& arguments) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 1024> text{};
  const std::string& format = arguments.require(0, "format").string();
  // A program that embeds the engine may have set another.
  static auto* const kEnglish = ::newlocale(LC_ALL_MASK, "C", nullptr);
  return std::string(text.data(),
                     ::strftime_l(text.data(), text.size(), format.c_str(), &local, kEnglish));
}

}  // namespace

const Value* find_global(const std::string& name) {
  static const std::map<std::string, Value> kGlobals{
      {"range", Function(range)},
      {"dict", Function(dict_of)},
      {"namespace", Function(make_namespace)},
      {"raise_exception", Function(raise_exception)},
      {"strftime_now", Function(strftime_now)},
  };
  const auto found = kGlobals.find(name);
  return found != kGlobals.end() ? &found->second : nullptr;
}

}  // namespace isoline::text::jinja
