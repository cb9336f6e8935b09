#pragma once

#include <map>
#include <string>

#include "artifact/manifest.h"
#include "loading/model/model_source.h"

namespace isoline::loading {

// All that goes into a compiled model, apart from its weights' own bytes.
struct CompiledInputs {
  // Leaves origin.weights empty, since it takes reading them all.
  CompiledInputs(const ModelSource& source, const Options& options);

  // What a model that was compiled with this manifest has otherwise. Empty if it will do.
  std::vector<std::string> differences(const artifact::Manifest& manifest) const;

  artifact::Origin origin;
  std::map<std::string, std::string> files;  // Contents, by name.
  std::vector<std::string> adapters;
};

}  // namespace isoline::loading
