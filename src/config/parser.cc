#include "config/parser.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <set>

#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "config/config_file.h"
#include "config/values.h"

namespace isoline::config {
namespace {

struct Spelling {
  const Flag* flag;
  bool negated = false;
};

// What a flag was given.
struct Setting {
  bool negated = false;
  std::vector<std::string> values;
  Json keyed;  // From --flag.key VALUE.
};

const Flag kConfig{"--config", "FILE"};

bool looks_like_flag(const std::string& word) {
  return word.size() > 1 && word[0] == '-' &&
         std::isdigit(static_cast<unsigned char>(word[1])) == 0 && word[1] != '.';
}

// As JSON if it is that, else as a number with a suffix, else as text.
Json guess_value(const std::string& text) {
  try {
    return parse_json(text, "");
  } catch (const InputError&) {
    const std::optional<size_t> size = parse_suffixed(text);
    return size ? Json(*size) : Json(text);
  }
}

void set_key(Json& root, std::string_view path, const std::string& text) {
  const std::vector<std::string_view> keys = split(path, ".+");
  if (keys.empty() || keys.size() > kMaxJsonDepth)
    throw UsageError(fmt::format("'{}' is not a key", path));
  Json* at = &root;
  for (const std::string_view key : keys) {
    if (!at->is_object()) *at = Json::object();
    at = &(*at)[key];
  }
  if (!path.ends_with('+')) {
    *at = guess_value(text);
    return;
  }
  if (!at->is_array()) *at = Json::array();
  for (const std::string_view item : split(text, ",")) at->push_back(item);
}

class Parser {
 public:
  explicit Parser(const Flags& flags) : flags_(flags) {
    spellings_["--config"] = {&kConfig};
    for (const Flag& flag : flags) {
      if (!flag.names.empty() && !flag.names.starts_with('-')) positional_ = &flag;
      for (const std::string_view name : split(flag.names, ",")) {
        spellings_[std::string(name)] = {&flag};
        if (!flag.value.empty() || !name.starts_with("--")) continue;
        spellings_.emplace(fmt::format("--no-{}", name.substr(2)), Spelling{&flag, true});
      }
    }
  }

  bool takes_value(const std::string& word) const {
    const auto found = spellings_.find(replace_all(word, "_", "-"));
    return found != spellings_.end() && !found->second.flag->value.empty();
  }

  void run(std::span<const std::string> arguments) {
    for (rest_ = arguments; !rest_.empty();) read_next();
    if (const auto config = settings_.find(&kConfig); config != settings_.end()) {
      read_config(config->second.values.front());
    }
    for (const Flag& flag : flags_) {
      if (flag.names.empty()) flag.set("");
      if (const auto given = settings_.find(&flag); given != settings_.end())
        apply(flag, given->second);
    }
    log_settings_without_effect();
  }

  // What was given before wins.
  void read_members(const Json& object, bool is_file) {
    std::set<const Flag*> seen;
    for (const auto& [key, value] : object.items()) {
      const auto [flag, negated] = find("--" + key, false);
      if (!seen.insert(flag).second) reject("it lists '{}' twice", key);
      if (flag == &kConfig && is_file) reject("one config file cannot name another");
      if (value.is_null() && is_file && flag->restricts && !settings_.contains(flag)) {
        reject("'{}' is empty; give it a value, in quotes if that starts with #, or remove it",
               key);
      }
      if (value.is_null() || (flag->names == "--model" && settings_.contains(positional_)))
        continue;
      settings_.emplace(flag, setting_from(*flag, negated, value));
    }
  }

 private:
  bool is_flag(const std::string& word) const {
    return word.starts_with('-') &&
           spellings_.contains(replace_all(word.substr(0, word.find_first_of("=.")), "_", "-"));
  }

  std::string take() {
    std::string word = rest_.front();
    rest_ = rest_.subspan(1);
    return word;
  }

  void read_next() {
    std::string word = take();
    if (!looks_like_flag(word)) {
      if (positional_ == nullptr || settings_.contains(positional_)) {
        throw UsageError(fmt::format("the argument '{}' was not expected", word));
      }
      settings_[positional_].values = {word};
      return;
    }
    if (word.size() == 3 && word.starts_with("-O")) word.insert(2, "=");
    const size_t equals = word.find('=');
    const std::string name = word.substr(0, equals);
    const size_t dot = name.find('.');
    const auto [flag, negated] = find(name.substr(0, dot), true);
    std::vector<std::string> values =
        read_values(*flag, equals == word.npos ? nullptr : &word[equals + 1]);

    const bool is_repeated = settings_.contains(flag);
    Setting& setting = settings_[flag];
    if (dot != name.npos) {
      if (flag->value != "JSON")
        throw UsageError(fmt::format("{} takes no keys, as in {}", flag->name(), name));
      return set_key(setting.keyed, name.substr(dot), values.front());
    }
    if (is_repeated && !flag->repeats) {
      log::warning("{} is given more than once, and the last counts", flag->name());
      setting.values.clear();
    }
    setting.negated = negated;
    setting.values.insert(setting.values.end(), values.begin(), values.end());
  }

  std::vector<std::string> read_values(const Flag& flag, const char* attached) {
    if (flag.value.empty()) {
      if (attached != nullptr) throw UsageError(fmt::format("{} takes no value", flag.name()));
      return {""};
    }
    std::vector<std::string> values;
    if (attached != nullptr) {
      values.emplace_back(attached);
    } else if (!flag.is_list() && !rest_.empty() && !is_flag(rest_.front())) {
      values.push_back(take());
    }
    while (attached == nullptr && flag.is_list() && !rest_.empty() &&
           !looks_like_flag(rest_.front()))
      values.push_back(take());
    if (values.empty()) throw UsageError(fmt::format("{} needs a value", flag.name()));
    return values;
  }

  Spelling find(const std::string& written, bool may_be_short) const {
    const std::string name = replace_all(written, "_", "-");
    auto next = spellings_.lower_bound(name);
    if (next != spellings_.end() && next->first == name) return next->second;
    std::map<std::pair<const Flag*, bool>, std::string> longer;
    for (; may_be_short && name.size() > 2 && next != spellings_.end() &&
           next->first.starts_with(name);
         ++next) {
      longer.emplace(std::pair(next->second.flag, next->second.negated), next->first);
    }
    if (longer.size() == 1) return spellings_.at(longer.begin()->second);
    if (longer.size() > 1) {
      std::set<std::string> names;
      for (const auto& [key, candidate] : longer) names.insert(candidate);
      throw UsageError(fmt::format("{} could be any of {}", written, fmt::join(names, ", ")));
    }
    std::vector<std::string> names;
    for (const auto& [candidate, spelling] : spellings_) names.push_back(candidate);
    throw UsageError(fmt::format("there is no flag {}{}", written, suggestion(name, names)));
  }

  // The command line wins over the file.
  void read_config(const std::string& path) {
    try {
      read_members(read_config_file(path), /*is_file=*/true);
    } catch (const Error& error) {
      throw UsageError(fmt::format("--config {}: {}", path, error.what()));
    }
  }

  static Setting setting_from(const Flag& flag, bool negated, const Json& value) {
    if (flag.value.empty()) {
      const auto on = as_boolean(value.is_string() ? value.get<std::string>() : to_text(value));
      if (!on) reject("{} must be true or false", flag.name().substr(2));
      return {negated == *on, {""}};
    }
    Setting setting;
    const bool is_many = value.is_array() && (flag.is_list() || flag.repeats);
    for (const Json& item : is_many ? value : Json::array({value})) {
      if (item.is_null()) reject("{} has an empty item", flag.name().substr(2));
      setting.values.push_back(item.is_string() ? item.get<std::string>() : to_text(item));
    }
    return setting;
  }

  static void apply(const Flag& flag, const Setting& setting) {
    try {
      if (setting.negated) return flag.unset ? flag.unset() : void();
      if (!setting.keyed.is_null()) return flag.set(to_text(setting.keyed));
      const auto is_blank = [](const std::string& value) { return trim(value).empty(); };
      if (flag.restricts && std::ranges::all_of(setting.values, is_blank))
        reject("must not be empty; give it a value, or leave it out");
      for (const std::string& value : setting.values) flag.set(value);
    } catch (const InputError& error) {
      throw UsageError(fmt::format("{} {}", flag.name(), error.what()));
    }
  }

  const Flags& flags_;
  const Flag* positional_ = nullptr;
  std::map<std::string, Spelling> spellings_;
  std::span<const std::string> rest_;
  std::map<const Flag*, Setting> settings_;
};

}  // namespace

void parse_flags(const Flags& flags, std::span<const std::string> arguments) {
  Parser(flags).run(arguments);
}

void parse_keywords(const Flags& flags, const Json& keywords) {
  Parser parser(flags);
  parser.read_members(keywords, /*is_file=*/false);
  parser.run({});
}

std::optional<std::string> asks_for_help(const Flags& flags,
                                         std::span<const std::string> arguments) {
  constexpr std::string_view kWithTopic = "--help=";
  const Parser parser(flags);
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& word = arguments[i];
    if (word == "-h" || word == "--help") return "";
    if (word.starts_with(kWithTopic)) return word.substr(kWithTopic.size());
    if (parser.takes_value(word)) ++i;
  }
  return std::nullopt;
}

}  // namespace isoline::config
