#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "loading/options.h"

namespace isoline::loading {

// Settings that a compiled model suggests, by the name of their flag.
using Defaults = std::map<std::string, std::string>;

// Writes the model as a folder that stands alone. The folder changes only once that has passed the
// self-check.
void compile(const Options& options, const Defaults& defaults, const std::filesystem::path& folder);

// If the options name a folder for the compiled model, makes sure that it holds this one, and
// points them at it. They are left as they are if the checkpoint itself has to serve.
void use_compiled_folder(Options& options, const Defaults& defaults);

}  // namespace isoline::loading
