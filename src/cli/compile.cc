#include "loading/compiling/compile.h"

#include "cli/command.h"
#include "config/compiled_flags.h"
#include "config/engine_flags.h"
#include "loading/executor/device_choice.h"

namespace isoline::cli {
namespace {

class Compile final : public Command {
 public:
  std::string name() const override { return "compile"; }
  std::string summary() const override {
    return "Write a model as one folder that stands alone and starts at once";
  }

  Flags flags() override {
    const Flag output{"-o,--output", "FOLDER", "Where to write it",
                      [&](Text text) { options_.compile.folder = text; }};
    return config::join({config::engine_flags(options_), {output}});
  }

  int run() override {
    config::require_model(options_);
    if (options_.compile.folder.value_or("").empty()) {
      throw UsageError("name the folder to write, with -o");
    }
    options_.compile.only = true;
    loading::choose_device(options_);
    loading::compile(options_, config::defaults_to_save(options_), *options_.compile.folder);
    return 0;
  }

 private:
  loading::Options options_;
};

}  // namespace

std::unique_ptr<Command> compile_command() { return std::make_unique<Compile>(); }

}  // namespace isoline::cli
