#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "base/json_fields.h"
#include "checkpoint/folder.h"

namespace isoline::checkpoint {

struct Wanted {
  std::string revision = "main";
  std::optional<std::filesystem::path> cache;  // In place of the standard one.
  // Weights are downloaded only if this is set, and only once it has accepted the other files. It
  // refuses by throwing.
  std::function<void(const Folder& folder)> weights_if;
  Contents contents = Contents::kWeights;  // With kHeaders, weight files stay on the hub.
  bool adapter = false;                    // The name is an adapter's, not a model's.
  bool mmproj = false;                     // Whether GGUF's vision tower is of use.
};

// The folder that holds `model`, which is a folder itself, a GGUF file or a name on the hub. A
// folder or a name may go on with ":QUANTIZATION" or "/FILE.gguf". Downloads what the cache lacks,
// and makes do with the cache when the hub is out of reach.
Folder locate(const std::string& model, const Wanted& wanted);

// The folder that `locate` will give, if `model` is a compiled one. Only its manifest is fetched.
std::optional<std::filesystem::path> find_compiled(const std::string& model, const Wanted& wanted);

}  // namespace isoline::checkpoint
