#pragma once

#include <filesystem>

#include "base/json_fields.h"

namespace isoline::config {

// A YAML mapping, as a JSON object. A flag's own values stay as they are written, so a name 3.10 is
// not the number 3.1; those inside a further mapping are typed as PyYAML types them.
Json read_config_file(const std::filesystem::path& path);

std::optional<bool> as_boolean(const std::string& text);

}  // namespace isoline::config
