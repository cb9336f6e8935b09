#pragma once

#include <functional>
#include <initializer_list>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"

namespace isoline::config {

// A wrong command line. The exit status is 2, where any other failure gives 1.
class UsageError : public Error {
 public:
  using Error::Error;
};

using Text = const std::string&;

// One row of the table that feeds the command line, the YAML file, the help and the reference page.
struct Flag {
  enum class Fate : uint8_t { kHonoured, kMoot, kRefused };

  // "--port" or "-q,--quantization"; without dashes, a positional argument. A row with no name is
  // set whatever the command line says, when its turn comes.
  std::string names;
  // What the help calls the value. Empty for a switch; ending in "..." for a list. "JSON" may also
  // be given a key at a time, as --flag.key VALUE.
  std::string value;
  std::string help;  // For a flag that is not honoured, the reason. Empty to leave it unlisted.
  // Called for each value in turn, or for a switch with "". Refuses a value with an InputError.
  std::function<void(const std::string&)> set;
  std::function<void()> unset;  // For --no-NAME, where that is not the default.
  Fate fate = Fate::kHonoured;
  bool repeats = false;    // Every occurrence counts, and not only the last.
  bool restricts = false;  // It narrows access, so an empty value is refused and not passed over.

  std::string name() const { return names.substr(names.rfind(',') + 1); }
  bool is_list() const { return value.ends_with("..."); }
};
using Flags = std::vector<Flag>;

// Settings that have no effect are gathered on the thread that reads them, and logged as one line.
void note_no_effect(const std::string& name, const std::string& reason);
void log_settings_without_effect();

// Accepts a flag that cannot change a result, and notes that it has no effect.
Flag moot_flag(const std::string& names, std::string value, const std::string& reason);

// Names a flag that is known but cannot be honoured, and stops with the reason.
Flag refused_flag(const std::string& names, std::string value, const std::string& reason);

Flag switch_flag(std::string names, std::string help, bool& target);

// Marks a flag that narrows who or what the server will talk to.
Flag restricting(Flag flag);

// Flags that share a fate. They are separated by spaces, and lack their dashes; "=" marks one that
// takes a value, "=..." one that takes several, and "={}" one that takes JSON. A short name may
// come first, as in "-ep,enable-expert-parallel".
struct FlagGroup {
  std::string_view flags;
  const char* reason;
};
Flags expand(std::span<const FlagGroup> groups,
             Flag (*make)(Text names, std::string value, Text reason));

Flags join(std::initializer_list<Flags> tables);

}  // namespace isoline::config
