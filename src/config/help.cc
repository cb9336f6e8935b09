#include "config/help.h"

#include <algorithm>

#include "base/strings.h"

namespace isoline::config {
namespace {

using Fate = Flag::Fate;

constexpr const char* kConfigHelp = "Take flags from this YAML file";

// Flags of one fate, by their reasons, in the order in which those first appear.
std::vector<std::pair<std::string, std::string>> by_reason(const Flags& flags, Fate fate,
                                                           std::string_view quote) {
  std::vector<std::pair<std::string, std::string>> groups;
  for (const Flag& flag : flags) {
    if (flag.fate != fate) continue;
    auto group = std::ranges::find(groups, flag.help, &std::pair<std::string, std::string>::first);
    if (group == groups.end()) group = groups.insert(group, {flag.help, ""});
    for (const std::string_view name : split(flag.names, ",")) {
      group->second += fmt::format("{0}{1}{2}{1}", group->second.empty() ? "" : ", ", quote, name);
    }
  }
  return groups;
}

bool is_listed(const Flag& flag) { return flag.fate == Fate::kHonoured && !flag.help.empty(); }

std::string usage_of(const Flag& flag) {
  if (!flag.names.starts_with('-')) return flag.names;
  return replace_all(flag.names, ",", ", ") + (flag.value.empty() ? "" : " " + flag.value);
}

std::string wrapped(std::string_view text, size_t indent) {
  constexpr size_t kWidth = 100;
  std::string lines;
  size_t column = indent;
  for (const std::string_view word : split(text, " ")) {
    if (column > indent) {
      const bool fits = column + 1 + word.size() <= kWidth;
      lines += fits ? " " : "\n" + std::string(indent, ' ');
      column = fits ? column + 1 : indent;
    }
    lines += word;
    column += word.size();
  }
  return lines;
}

}  // namespace

std::string flags_as_help(const Flags& flags, bool all) {
  constexpr size_t kColumn = 36;
  std::string text;
  for (const Flag& flag : flags) {
    if (!is_listed(flag)) continue;
    const std::string usage = "  " + usage_of(flag);
    text += usage.size() < kColumn ? fmt::format("{:{}}", usage, kColumn)
                                   : usage + "\n" + std::string(kColumn, ' ');
    text += wrapped(flag.help, kColumn) + "\n";
  }
  text += fmt::format("{:{}}{}\n", "  --config FILE", kColumn, kConfigHelp);
  if (!all)
    return text +
           "\n--help=all also lists the flags that have no effect, and those that are refused.\n";
  for (const auto& [fate, heading] :
       {std::pair(Fate::kMoot, "No effect"), {Fate::kRefused, "Refused"}}) {
    for (const auto& [reason, names] : by_reason(flags, fate, "")) {
      text += fmt::format("\n{}: {}\n  {}\n", heading, reason, wrapped(names, 2));
    }
  }
  return text;
}

std::string flags_as_markdown(const Flags& flags) {
  const auto row = [](const std::string& first, const std::string& second) {
    return fmt::format("| {} | {} |\n", replace_all(first, "|", "\\|"), second);
  };
  std::string text = "## Honoured\n\n| Flag | Meaning |\n|---|---|\n";
  for (const Flag& flag : flags) {
    if (is_listed(flag)) text += row("`" + usage_of(flag) + "`", flag.help);
  }
  text += row("`--config FILE`", kConfigHelp);
  for (const auto& [fate, heading] :
       {std::pair(Fate::kMoot, "Accepted, with no effect"), {Fate::kRefused, "Refused"}}) {
    text += fmt::format("\n## {}\n\n| Flags | Reason |\n|---|---|\n", heading);
    for (const auto& [reason, names] : by_reason(flags, fate, "`")) text += row(names, reason);
  }
  return text;
}

}  // namespace isoline::config
