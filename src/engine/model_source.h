#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "engine/options.h"
#include "models/model.h"

namespace isoline::engine {

// A checkpoint that has been found, checked against its config and turned into a graph. Its weights
// are still on disk.
struct ModelSource {
  // Downloads what is missing.
  explicit ModelSource(const Options& options);

  std::filesystem::path folder;
  JsonFields config;
  models::Model model;
  std::map<std::string, std::string> set_aside;  // Tensors, with the reason for each.
  DType dtype;                                   // --dtype, with `auto` resolved.
};

// The folder of `model`, which may be another than options.model.
std::filesystem::path locate(const std::string& model, const Options& options, bool with_weights);

}  // namespace isoline::engine
