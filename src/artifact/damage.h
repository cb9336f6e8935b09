#pragma once

#include <filesystem>

#include "base/error.h"

namespace isoline::artifact {

// A compiled model is not as it was written. Compiling it again would mend that.
class Damage : public Error {
 public:
  Damage(const std::filesystem::path& file, std::string_view problem)
      : Error(fmt::format("{} is damaged: {}", file.string(), problem)) {}
};

}  // namespace isoline::artifact
