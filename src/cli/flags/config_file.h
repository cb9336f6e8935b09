#pragma once

#include <filesystem>

#include "base/json_fields.h"

namespace isoline::cli {

// A YAML mapping, as a JSON object. Plain scalars are typed as PyYAML types them.
Json read_config_file(const std::filesystem::path& path);

}  // namespace isoline::cli
