#pragma once

#include <memory>
#include <string>
#include <vector>

#include "config/flag.h"

namespace isoline::cli {

using config::Flag;
using config::Flags;
using config::Text;
using config::UsageError;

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
std::unique_ptr<Command> complete_command();
std::unique_ptr<Command> run_command();
std::unique_ptr<Command> run_batch_command();
std::unique_ptr<Command> inspect_command();
std::unique_ptr<Command> bench_command();
std::unique_ptr<Command> compile_command();

// The whole program, for the arguments after its name. Returns the exit status.
int run_program(std::vector<std::string> arguments);

}  // namespace isoline::cli
