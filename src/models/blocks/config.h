#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "base/activation_fn.h"
#include "base/json_fields.h"

// Readers for the parts of config.json that families share.
namespace isoline::models {

inline constexpr size_t kMaxDimension = size_t{1} << 24U;
inline constexpr size_t kMaxLayers = 1024;

// A size between 1 and kMaxDimension. It is required unless there is a fallback.
size_t dimension(const JsonFields& config, std::string_view key,
                 std::optional<size_t> fallback = std::nullopt);

// A dimension with a tighter limit.
size_t at_most(const JsonFields& config, std::string_view key, std::optional<size_t> fallback,
               size_t limit);

// A number above zero, likewise.
double positive(const JsonFields& config, std::string_view key,
                std::optional<double> fallback = std::nullopt);

// The part about the language model, which is all of it unless there is an encoder.
JsonFields text_config(const JsonFields& config);

// For each layer, whether layer_types calls it `type` and not full_attention. None without the key.
std::optional<std::vector<bool>> layer_types(const JsonFields& config, size_t layers,
                                             std::string_view type);

// For each layer, whether it slides. Without layer_types, the last of every `period` does not.
std::vector<bool> sliding_layers(const JsonFields& config, size_t layers, size_t period);

// A GELU or SiLU, by transformers' name for it.
ActivationFn read_activation(const JsonFields& config, std::string_view key, const char* fallback);

// Refuses a key that is present and is not this text, or is true.
void require_text(const JsonFields& config, std::string_view key, const std::string& only);
void require_false(const JsonFields& config, std::string_view key);

// Refuses any other hidden_act.
void require_silu(const JsonFields& config);

std::optional<size_t> sliding_window(const JsonFields& config);

// For each layer, its sliding window if it has one, as Qwen's configs declare them.
std::vector<std::optional<size_t>> sliding_windows(const JsonFields& config, size_t layers);

}  // namespace isoline::models
