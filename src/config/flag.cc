#include "config/flag.h"

#include <fmt/format.h>

#include <map>
#include <set>

#include "base/log.h"
#include "base/strings.h"

namespace isoline::config {

namespace {

thread_local std::map<std::string, std::set<std::string>> names_by_reason;

}  // namespace

void note_no_effect(const std::string& name, const std::string& reason) {
  names_by_reason[reason].insert(name);
}

void log_settings_without_effect() {
  std::vector<std::string> groups;
  for (const auto& [reason, names] : std::exchange(names_by_reason, {}))
    groups.push_back(fmt::format("{} ({})", fmt::join(names, ", "), reason));
  if (!groups.empty()) log::info("no effect here: {}", fmt::join(groups, "; "));
}

Flag moot_flag(const std::string& names, std::string value, const std::string& reason) {
  Flag flag{.names = names, .value = std::move(value), .help = reason, .fate = Flag::Fate::kMoot};
  flag.set = [name = flag.name(), reason](Text) { note_no_effect(name, reason); };
  flag.unset = [name = flag.name(), reason] { note_no_effect("--no-" + name.substr(2), reason); };
  return flag;
}

Flag refused_flag(const std::string& names, std::string value, const std::string& reason) {
  const bool is_switch = value.empty();
  return {.names = names,
          .value = std::move(value),
          .help = reason,
          .set =
              [reason, is_switch](Text text) {
                // These leave the feature off, in vLLM too.
                const bool is_unset = text.empty() || ascii_lower(text) == "none" || text == "{}";
                if (is_switch || !is_unset) reject("is refused: {}", reason);
              },
          .fate = Flag::Fate::kRefused};
}

Flag switch_flag(std::string names, std::string help, bool& target) {
  return {std::move(names), "", std::move(help), [&](Text) { target = true; },
          [&] { target = false; }};
}

Flag restricting(Flag flag) {
  flag.restricts = true;
  return flag;
}

Flags expand(std::span<const FlagGroup> groups,
             Flag (*make)(Text names, std::string value, Text reason)) {
  Flags flags;
  for (const FlagGroup& group : groups) {
    for (const std::string_view word : split(group.flags, " ")) {
      const size_t equals = word.find('=');
      std::string names(word.substr(0, equals));
      names.insert(names.rfind(',') + 1, "--");
      const std::string value =
          equals == word.npos ? "" : "VALUE" + std::string(word.substr(equals + 1));
      flags.push_back(make(names, word.ends_with("{}") ? "JSON" : value, group.reason));
    }
  }
  return flags;
}

Flags join(std::initializer_list<Flags> tables) {
  Flags flags;
  for (const Flags& table : tables) flags.insert(flags.end(), table.begin(), table.end());
  return flags;
}

}  // namespace isoline::config
