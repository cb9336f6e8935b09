#pragma once

#include "gguf/import.h"

namespace isoline::gguf {

// Wraps an imported language model, and gives it the tower of an mmproj file. Returns the settings
// of its processor; or nothing, with a warning and no change, if the tower is not one for it.
std::optional<Json> add_vision(Import& language, const JsonFields& language_metadata,
                               const Header& mmproj);

}  // namespace isoline::gguf
