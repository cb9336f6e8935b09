#include "checkpoint/adapter/peft_config.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "checkpoint/adapter/modules.h"

namespace isoline::checkpoint {
namespace {

bool is_set(const Json& value) { return !value.empty() && value != false; }

JsonFields supported(const JsonFields& config) {
  if (config.require<std::string>("peft_type") != "LORA")
    config.reject("peft_type", "must be LORA");
  constexpr std::array kChangeMeaning{"alora_invocation_tokens", "layer_replication"};
  constexpr std::array kUnderstood{"use_dora",     "use_rslora",   "eva_config",
                                   "loftq_config", "corda_config", "runtime_config"};
  for (const auto& [key, value] : config.json().items()) {
    // peft names each new variant in one of these two ways.
    const bool is_variant = key.starts_with("use_") || key.ends_with("_config");
    if (is_set(value) && (is_variant ? std::ranges::count(kUnderstood, key) == 0
                                     : std::ranges::count(kChangeMeaning, key) > 0)) {
      config.reject(key, "is not supported");
    }
  }
  const Json* start = config.find("init_lora_weights");
  if (start != nullptr && !start->is_boolean() && *start != "gaussian" && *start != "eva" &&
      *start != "orthogonal" && *start != "mica") {
    config.reject("init_lora_weights",
                  fmt::format("is {:.40}, which alters the base weights; peft can convert such "
                              "an adapter as it saves it",
                              to_text(*start)));
  }
  return config;
}

NamePattern pattern_at(const JsonFields& config, const char* key, std::string pattern) {
  try {
    return {std::move(pattern), NamePattern::Anchor::kStart};
  } catch (const Error& error) {
    config.reject(key, fmt::format("is unusable: {}", error.what()));
  }
}

std::vector<std::pair<NamePattern, double>> read_overrides(const JsonFields& config,
                                                           const char* key) {
  constexpr size_t kMaxPatterns = 4096;
  std::vector<std::pair<NamePattern, double>> overrides;
  const auto patterns = config.get<JsonFields>(key);
  if (!patterns) return overrides;
  if (patterns->json().size() > kMaxPatterns)
    config.reject(key, fmt::format("has more than {} patterns", kMaxPatterns));
  for (const auto& [pattern, value] : patterns->json().items()) {
    const auto number = patterns->convert<double>(value, pattern);
    overrides.emplace_back(pattern_at(config, key, fmt::format(R"((.*\.)?({})$)", pattern)),
                           number);
  }
  return overrides;
}

// A bare list is the embedding's.
std::vector<std::pair<std::string, std::vector<size_t>>> read_trained_tokens(
    const JsonFields& config) {
  const char* key = "trainable_token_indices";
  const Json* given = config.find(key);
  if (given == nullptr || given->empty()) return {};
  if (!given->is_object()) return {{"embed_tokens", config.list<size_t>(key)}};
  std::vector<std::pair<std::string, std::vector<size_t>>> tokens;
  const auto modules = config.require<JsonFields>(key);
  constexpr size_t kMaxModules = 4096;
  if (given->size() > kMaxModules)
    config.reject(key, fmt::format("names more than {} modules", kMaxModules));
  for (const std::string& name : modules.keys())
    tokens.emplace_back(name, modules.list<size_t>(name));
  return tokens;
}

// Releases before 0.18 did not write theirs.
std::array<size_t, 3> release_of(const JsonFields& config) {
  const auto version = config.get<std::string>("peft_version", "0");
  const std::vector<std::string_view> parts = split(version, ".");
  std::array<size_t, 3> numbers{};
  for (size_t i = 0; i < std::min(parts.size(), numbers.size()); ++i) {
    std::from_chars(parts[i].begin(), parts[i].end(), numbers[i]);
  }
  return numbers;
}

double first_match(const std::vector<std::pair<NamePattern, double>>& overrides,
                   const std::string& module, double fallback) {
  const auto found = std::ranges::find_if(
      overrides, [&](const auto& entry) { return entry.first.matches(module); });
  return found != overrides.end() ? found->second : fallback;
}

}  // namespace

PeftConfig::Selection::Selection(const JsonFields& config, const char* key) {
  const Json* value = config.find(key);
  if (value == nullptr || !value->is_string()) {
    suffixes = config.list<std::string>(key);
  } else {
    all_linear = *value == "all-linear";
    pattern = pattern_at(config, key,
                         fmt::format("(?:{})$", all_linear ? ".*" : value->get<std::string>()));
  }
}

bool PeftConfig::Selection::holds(const std::string& module) const {
  if (pattern) return pattern->matches(module);
  return std::ranges::any_of(suffixes, [&](const std::string& suffix) {
    return module == suffix || module.ends_with("." + suffix);
  });
}

PeftConfig::PeftConfig(const JsonFields& config)
    : trained_tokens(read_trained_tokens(supported(config))),
      use_dora(config.get("use_dora", false)),
      lora_bias(config.get("lora_bias", false)),
      ensure_weight_tying(config.get("ensure_weight_tying", false)),
      fan_in_fan_out(config.get("fan_in_fan_out", false)),
      transposes_experts(release_of(config) < std::array<size_t, 3>{0, 19, 1}),
      rank_(config.get<size_t>("r", 8)),
      alpha_(config.get("lora_alpha", 8.0)),
      use_rslora_(config.get("use_rslora", false)),
      ranks_(read_overrides(config, "rank_pattern")),
      alphas_(read_overrides(config, "alpha_pattern")),
      targeted_(config, "target_modules"),
      excluded_(config, "exclude_modules"),
      parameters_(config, "target_parameters"),
      saved_(config.list<std::string>("modules_to_save")),
      layers_(config.list<size_t>("layers_to_transform")) {
  // peft's choice for every supported family.
  if (!config.has("target_modules") && !config.has("target_parameters")) {
    targeted_.suffixes = {"q_proj", "v_proj"};
  }
  if (use_dora && lora_bias) config.reject("lora_bias", "cannot be combined with use_dora");
}

bool PeftConfig::targets(const std::string& module, std::optional<size_t> layer) const {
  if (!layer && targeted_.all_linear) return false;
  const bool is_named_in_full = std::ranges::count(targeted_.suffixes, module) > 0;
  const bool in_layer =
      layers_.empty() || is_named_in_full || (layer && std::ranges::count(layers_, *layer) > 0);
  return in_layer && targeted_.holds(module) && !excluded_.holds(module);
}

// An entry names the module, or one around it. Older releases of peft matched any suffix, and so
// saved more than this asks for.
bool PeftConfig::saves_whole(const std::string& module) const {
  return std::ranges::any_of(
      saved_, [&](const std::string& entry) { return has_dotted_part(module, entry); });
}

const std::vector<size_t>* PeftConfig::trained_rows(const std::string& module) const {
  for (const auto& [ending, rows] : trained_tokens) {
    if (without_wrappers(module).ends_with(without_wrappers(ending))) return &rows;
  }
  return nullptr;
}

size_t PeftConfig::rank(const std::string& module) const {
  return static_cast<size_t>(
      std::clamp(first_match(ranks_, module, static_cast<double>(rank_)), 0.0, 1e9));
}

double PeftConfig::scale(const std::string& module) const {
  const auto r = static_cast<double>(rank(module));
  return first_match(alphas_, module, alpha_) / (use_rslora_ ? std::sqrt(r) : r);
}

}  // namespace isoline::checkpoint
