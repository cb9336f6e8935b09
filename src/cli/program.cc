#include <CLI/CLI.hpp>
#include <algorithm>
#include <csignal>
#include <set>

#include "base/log.h"
#include "base/version.h"
#include "cli/command.h"

namespace isoline::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

void add_flag(CLI::App& app, const Flag& flag) {
  const auto set = [flag](const std::string& value) {
    try {
      flag.set(value);
    } catch (const InputError& error) {
      const std::string longest = flag.names.substr(flag.names.rfind(',') + 1);
      throw UsageError(fmt::format("{} {}", longest, error.what()));
    }
  };
  const auto set_each = [set](const CLI::results_t& values) {
    std::ranges::for_each(values, set);
    return true;
  };
  CLI::Option* option = nullptr;
  if (flag.value.empty()) {
    option =
        app.add_flag_callback(flag.names, [set] { set(""); }, flag.help)->disable_flag_override();
  } else {
    option = app.add_option(flag.names, set_each, flag.help)->option_text(flag.value);
    if (flag.names.starts_with('-')) option->take_all();
    if (flag.value.ends_with("...")) option->expected(1, -1)->allow_extra_args();
  }
  if (flag.help.empty()) option->group("");
}

// inference_demo takes two flags before its command.
void move_command_first(std::vector<std::string>& arguments) {
  auto word = arguments.begin();
  while (word != arguments.end() &&
         (word->starts_with("--model-type") || word->starts_with("--task-type"))) {
    if (word->find('=') == std::string::npos && word + 1 != arguments.end()) ++word;
    ++word;
  }
  if (word != arguments.end()) std::rotate(arguments.begin(), word, word + 1);
}

// As in vLLM, --max_model_len is --max-model-len. The value of a flag is left as it is.
void normalize_spelling(std::vector<std::string>& arguments,
                        const std::set<std::string>& take_values) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    std::string& argument = arguments[i];
    if (!argument.starts_with("--")) continue;
    std::replace(argument.begin(), std::ranges::find(argument, '='), '_', '-');
    if (take_values.contains(argument)) ++i;
  }
}

int dispatch(std::vector<std::string> arguments) {
  const std::array commands{serve_command(), chat_command(), run_command(), inspect_command(),
                            bench_command()};

  CLI::App app("An LLM inference engine and server for CPUs.", "isoline");
  app.set_version_flag("--version", fmt::format("isoline {}", version()));
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(38);
  std::set<std::string> take_values;
  for (const auto& command : commands) {
    CLI::App* parser = app.add_subcommand(command->name(), command->summary());
    for (const Flag& flag : command->flags()) {
      add_flag(*parser, flag);
      if (!flag.value.empty()) take_values.insert(flag.names);
    }
  }

  normalize_spelling(arguments, take_values);
  move_command_first(arguments);
  std::ranges::reverse(arguments);  // CLI11 takes them from the back.
  try {
    app.parse(arguments);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }
  for (const auto& command : commands) {
    if (app.got_subcommand(command->name())) return command->run();
  }
  throw UsageError("name a command, such as: isoline serve MODEL");
}

}  // namespace

int run_program(std::vector<std::string> arguments) {
  std::signal(SIGPIPE, SIG_IGN);
  try {
    return dispatch(std::move(arguments));
  } catch (const UsageError& error) {
    log::error("{} (see --help)", error.what());
    return kBadUsage;
  } catch (const std::bad_alloc&) {
    log::error("out of memory");
  } catch (const std::exception& error) {
    log::error("{}", error.what());
  }
  return kFailed;
}

}  // namespace isoline::cli
