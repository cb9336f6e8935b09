#include "models/blocks/config.h"

#include <fmt/core.h>

namespace isoline::models {

size_t dimension(const JsonFields& config, std::string_view key, std::optional<size_t> fallback) {
  const size_t value = fallback ? config.get(key, *fallback) : config.require<size_t>(key);
  if (value == 0 || value > kMaxDimension) {
    config.reject(key, fmt::format("must be between 1 and {}, not {}", kMaxDimension, value));
  }
  return value;
}

size_t at_most(const JsonFields& config, std::string_view key, std::optional<size_t> fallback,
               size_t limit) {
  const size_t value = dimension(config, key, fallback);
  if (value > limit) config.reject(key, fmt::format("is {}; the limit is {}", value, limit));
  return value;
}

double positive(const JsonFields& config, std::string_view key, std::optional<double> fallback) {
  const double value = fallback ? config.get(key, *fallback) : config.require<double>(key);
  if (value < 1e-30 || value > 1e30) {
    config.reject(key, fmt::format("must be between 1e-30 and 1e30, not {}", value));
  }
  return value;
}

JsonFields text_config(const JsonFields& config) { return config.get("text_config", config); }

std::optional<std::vector<bool>> layer_types(const JsonFields& config, size_t layers,
                                             std::string_view type) {
  if (!config.has("layer_types")) return std::nullopt;
  const auto types = config.list<std::string>("layer_types");
  if (types.size() != layers) {
    config.reject("layer_types", fmt::format("has {} entries for {} layers", types.size(), layers));
  }
  std::vector<bool> matches;
  for (const std::string& each : types) {
    if (each != type && each != "full_attention") {
      config.reject("layer_types", fmt::format("holds '{}', which is not supported", each));
    }
    matches.push_back(each == type);
  }
  return matches;
}

std::vector<bool> sliding_layers(const JsonFields& config, size_t layers, size_t period) {
  std::vector<bool> slides(layers);
  for (size_t i = 0; i < layers; ++i) slides[i] = (i + 1) % period != 0;
  return layer_types(config, layers, "sliding_attention").value_or(slides);
}

ActivationFn read_activation(const JsonFields& config, std::string_view key, const char* fallback) {
  const auto name = config.get<std::string>(key, fallback);
  if (name == "gelu") return ActivationFn::kGelu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh") return ActivationFn::kGeluByTanh;
  if (name == "silu" || name == "swish") return ActivationFn::kSilu;
  config.reject(key, "must be a GELU or SiLU");
}

void require_text(const JsonFields& config, std::string_view key, const std::string& only) {
  if (config.get(key, only) != only) config.reject(key, "must be " + only);
}

void require_false(const JsonFields& config, std::string_view key) {
  if (config.get(key, false)) config.reject(key, "is not supported");
}

void require_silu(const JsonFields& config) {
  const char* key = "hidden_act";
  const auto name = config.get<std::string>(key, "silu");
  if (name != "silu" && name != "swish") {
    config.reject(key, fmt::format("is '{}'; only silu is supported", name));
  }
}

std::optional<size_t> sliding_window(const JsonFields& config) {
  if (!config.get("use_sliding_window", false) || config.is_null("sliding_window")) return {};
  return dimension(config, "sliding_window", 4096);
}

std::vector<std::optional<size_t>> sliding_windows(const JsonFields& config, size_t layers) {
  const std::optional<size_t> window = sliding_window(config);
  const auto slides = layer_types(config, layers, "sliding_attention");
  std::vector<std::optional<size_t>> windows(layers);
  for (size_t i = 0; i < layers; ++i) {
    if (slides ? !(*slides)[i] : i < config.get<size_t>("max_window_layers", 28)) continue;
    if (slides && !window) {
      config.reject("layer_types",
                    "has sliding layers, but use_sliding_window or sliding_window is unset");
    }
    windows[i] = window;
  }
  return windows;
}

}  // namespace isoline::models
