#include <sys/resource.h>

#include <algorithm>
#include <iostream>

#include "base/log.h"
#include "base/strings.h"
#include "base/version.h"
#include "cli/command.h"
#include "cli/signals.h"
#include "config/engine_flags.h"
#include "config/help.h"
#include "config/parser.h"
#include "config/values.h"
#include "loading/executor/follower.h"

namespace isoline::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

// Each connection and each adapter holds one.
void allow_many_descriptors() {
  rlimit files{};
  if (::getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
}

// inference_demo takes two flags before its command.
void move_command_first(std::vector<std::string>& arguments) {
  const auto comes_early = [](const std::string& word) {
    const std::string name = replace_all(word, "_", "-");
    return name.starts_with("--model-type") || name.starts_with("--task-type");
  };
  auto word = arguments.begin();
  while (word != arguments.end() && comes_early(*word)) {
    if (word->find('=') == std::string::npos && word + 1 != arguments.end()) ++word;
    ++word;
  }
  if (word != arguments.end()) std::rotate(arguments.begin(), word, word + 1);
}

void print_help(const Command& command, const Flags& flags, const std::string& topic) {
  if (topic == "markdown") {
    std::cout << fmt::format(
        "# Flags of `isoline {0}`\n\nThis page is the output of `isoline {0} "
        "--help=markdown`.\n\n{1}",
        command.name(), config::flags_as_markdown(flags));
  } else if (topic == "names") {  // For shell completions.
    std::cout << "--config\n--help\n";
    for (const Flag& flag : flags) {
      const bool is_offered = flag.fate == Flag::Fate::kHonoured && flag.names.starts_with('-');
      if (is_offered) std::cout << flag.name() << '\n';
    }
  } else {
    std::cout << fmt::format("{}\n\nUsage: isoline {} [FLAGS]\n\n{}", command.summary(),
                             command.name(), config::flags_as_help(flags, !topic.empty()));
  }
}

int dispatch(std::vector<std::string> arguments) {
  const std::array commands{serve_command(), chat_command(),      complete_command(),
                            run_command(),   run_batch_command(), inspect_command(),
                            bench_command(), compile_command()};
  move_command_first(arguments);
  const std::string first = arguments.empty() ? "" : arguments.front();
  if (first == "bench" && arguments.size() > 1 && arguments[1] == "serve") {
    throw UsageError(
        "isoline bench times the engine alone; to load a running server, install vLLM or GuideLLM "
        "and point 'vllm bench serve' or 'guidellm' at it");
  }
  std::vector<std::string> names;
  std::string help =
      "An LLM inference engine and server for CPUs and GPUs.\n\nUsage: isoline COMMAND [FLAGS]\n\n";
  for (const auto& command : commands) {
    names.push_back(command->name());
    help += fmt::format("  {:12}{}\n", command->name(), command->summary());
    if (command->name() != first) continue;
    const Flags flags = command->flags();
    const auto rest = std::span(arguments).subspan(1);
    if (const std::optional<std::string> topic = config::asks_for_help(flags, rest)) {
      print_help(*command, flags, *topic);
      return 0;
    }
    config::parse_flags(flags, rest);
    return command->run();
  }

  if (first == "--version" || first == "-v") {
    std::cout << fmt::format("isoline {}\n", version());
  } else if (first == "--help" || first == "-h") {
    std::cout << help << "  --version   Print the release\n\nEach command has its own --help.\n";
  } else if (first.empty() || first.starts_with('-')) {
    throw UsageError("name a command, such as: isoline serve MODEL");
  } else {
    throw UsageError(
        fmt::format("there is no command '{}'{}", first, config::suggestion(first, names)));
  }
  return 0;
}

}  // namespace

int run_program(std::vector<std::string> arguments) {
  allow_many_descriptors();
  try {
    install_signal_handlers();
    config::read_log_level();
    if (loading::is_follower())
      log::set_threshold(log::Level::kWarning);  // The leader says it all.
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
