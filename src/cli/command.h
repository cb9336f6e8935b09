#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/error.h"

namespace isoline::cli {

// A wrong command line. The exit status is 2, where any other failure gives 1.
class UsageError : public Error {
 public:
  using Error::Error;
};

struct Flag {
  std::string names;  // "--port" or "-q,--quantization"; without dashes, a positional argument.
  std::string
      value;  // What the help calls the value. Empty for a switch; ending in "..." for a list.
  std::string help;  // Empty to leave the flag out of the help.
  // Called for each value in turn, or for a switch with "". Refuses a value with an InputError.
  std::function<void(const std::string&)> set;
};
using Flags = std::vector<Flag>;

// One of the program's subcommands. Its flags write into the object itself.
class Command {
 public:
  Command() = default;
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;
  virtual ~Command() = default;

  virtual std::string name() const = 0;
  virtual std::string summary() const = 0;
  virtual Flags flags() = 0;
  virtual int run() = 0;  // Returns the exit status.
};

std::unique_ptr<Command> serve_command();
std::unique_ptr<Command> chat_command();
std::unique_ptr<Command> run_command();
std::unique_ptr<Command> inspect_command();
std::unique_ptr<Command> bench_command();

// The whole program, for the arguments after its name. Returns the exit status.
int run_program(std::vector<std::string> arguments);

}  // namespace isoline::cli
