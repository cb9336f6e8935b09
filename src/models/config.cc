#include "models/config.h"

#include <fmt/core.h>

namespace isoline::models {

size_t dimension(const JsonFields& config, std::string_view key, std::optional<size_t> fallback) {
  const size_t value = fallback ? config.get(key, *fallback) : config.require<size_t>(key);
  if (value == 0 || value > kMaxDimension) {
    config.reject(key, fmt::format("must be between 1 and {}, not {}", kMaxDimension, value));
  }
  return value;
}

double positive(const JsonFields& config, std::string_view key, std::optional<double> fallback) {
  const double value = fallback ? config.get(key, *fallback) : config.require<double>(key);
  if (value < 1e-30 || value > 1e30) {
    config.reject(key, fmt::format("must be between 1e-30 and 1e30, not {}", value));
  }
  return value;
}

std::vector<std::optional<size_t>> sliding_windows(const JsonFields& config, size_t layers) {
  std::optional<size_t> window;
  if (config.get("use_sliding_window", false) && !config.is_null("sliding_window")) {
    window = dimension(config, "sliding_window", 4096);
  }

  std::vector<std::optional<size_t>> windows(layers);
  if (!config.has("layer_types")) {
    for (size_t i = config.get<size_t>("max_window_layers", 28); i < layers; ++i) {
      windows[i] = window;
    }
    return windows;
  }

  const auto types = config.list<std::string>("layer_types");
  if (types.size() != layers) {
    config.reject("layer_types", fmt::format("has {} entries for {} layers", types.size(), layers));
  }
  for (size_t i = 0; i < layers; ++i) {
    if (types[i] == "full_attention") continue;
    if (types[i] != "sliding_attention") {
      config.reject("layer_types", fmt::format("holds '{}', which is not supported", types[i]));
    }
    if (!window) {
      config.reject("layer_types",
                    "has sliding layers, but use_sliding_window or sliding_window is unset");
    }
    windows[i] = window;
  }
  return windows;
}

}  // namespace isoline::models
