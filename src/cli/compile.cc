#include "engine/compiling/compile.h"

#include "cli/command.h"
#include "cli/flags/compiled_flags.h"
#include "cli/flags/engine_flags.h"
#include "engine/loading/device_choice.h"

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
    return join({engine_flags(options_), {output}});
  }

  int run() override {
    require_model(options_);
    if (options_.compile.folder.value_or("").empty()) {
      throw UsageError("name the folder to write, with -o");
    }
    options_.compile.only = true;
    engine::choose_device(options_);
    engine::compile(options_, defaults_to_save(options_), *options_.compile.folder);
    return 0;
  }

 private:
  engine::Options options_;
};

}  // namespace

std::unique_ptr<Command> compile_command() { return std::make_unique<Compile>(); }

}  // namespace isoline::cli
