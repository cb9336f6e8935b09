#include <fmt/core.h>

#include <algorithm>

#include "base/json.h"
#include "checkpoint/quant_configs/name_pattern.h"
#include "checkpoint/quant_configs/quant_config.h"

namespace isoline::checkpoint {
namespace {

// An entry of `targets` or `ignore`: a module's name, "re:" and a pattern, or a class.
class Target {
 public:
  enum class Match : uint8_t { kNone, kClass, kPattern, kName };  // A later one wins.

  explicit Target(std::string text) : text_(std::move(text)) {
    if (text_.starts_with("re:")) pattern_.emplace(text_.substr(3), NamePattern::Anchor::kStart);
  }

  const std::string& text() const { return text_; }

  Match match(const Module& module) const {
    if (pattern_) return pattern_->matches(module.name) ? Match::kPattern : Match::kNone;
    if (text_ == module.name) return Match::kName;
    const bool embeds = module.role == Module::Role::kEmbedding;
    return text_ == (embeds ? "Embedding" : "Linear") ? Match::kClass : Match::kNone;
  }

 private:
  std::string text_;
  std::optional<NamePattern> pattern_;
};

struct SchemeRule {
  Target target;
  std::optional<Scheme> scheme;
};

bool is_static(const JsonFields& arguments) {
  const Json* dynamic = arguments.find("dynamic");
  return dynamic == nullptr || *dynamic == false;
}

void read_strategy(const JsonFields& weights, Scheme& scheme) {
  const auto strategy =
      weights.get<std::string>("strategy", weights.has("group_size") ? "group" : "tensor");
  if (strategy == "tensor") {
    scheme.block_rows.reset();
  } else if (strategy == "group" || strategy == "tensor_group") {
    weights.require<int64_t>("group_size");
    scheme.group = group_size(weights, std::nullopt);
    if (strategy == "tensor_group") scheme.scales = Scheme::Scales::kOverGlobal;
  } else if (strategy == "block") {
    read_block(weights, "block_structure", scheme);
  } else if (strategy != "channel") {
    weights.reject("strategy", fmt::format("is '{}', which is not supported", strategy));
  }
}

Code code_of(const JsonFields& weights) {
  const auto type = weights.get<std::string>("type", "int");
  if (type != "int" && type != "float") {
    weights.reject("type", fmt::format("is '{}', not int or float", type));
  }
  const Code integer = integer_code(weights, "num_bits", 8);
  if (type == "int") return integer;
  return integer == Code::kUint4 ? Code::kE2m1 : Code::kE4m3;
}

// `outer` is the group if that has a format, else the whole config.
void read_format(const JsonFields& outer, Scheme& scheme) {
  const auto format = outer.require<std::string>("format");
  const bool has_global = scheme.scales == Scheme::Scales::kOverGlobal;
  bool fits = false;
  if (format == "float-quantized" || format == "int-quantized" || format == "naive-quantized") {
    scheme.packing = Scheme::Packing::kBytes;
    fits = scheme.code != Code::kE2m1 && !has_global;
    if (scheme.code == Code::kUint4) scheme.code = Code::kUint8;
  } else if (format == "mxfp8-quantized") {
    scheme.packing = Scheme::Packing::kBytes;
    scheme.scales = Scheme::Scales::kExponents;
    fits = scheme.code == Code::kE4m3 && !has_global;
  } else if (format == "pack-quantized") {
    fits = is_integer(scheme.code) && !has_global;
  } else if (format == "nvfp4-pack-quantized") {
    fits = scheme.code == Code::kE2m1 && has_global;
  } else if (format == "mxfp4-pack-quantized") {
    scheme.scales = Scheme::Scales::kExponents;
    fits = scheme.code == Code::kE2m1 && !has_global;
  } else {
    outer.reject("format", fmt::format("is '{}', which is not supported", format));
  }
  if (!fits) {
    outer.reject("format", fmt::format("is '{}', which cannot hold the weights that the config "
                                       "describes by type, num_bits and strategy",
                                       format));
  }
}

std::optional<Scheme> scheme_of(const JsonFields& group, const JsonFields& settings) {
  const auto weights = group.get<JsonFields>("weights");
  if (!weights) return std::nullopt;
  Scheme scheme{.packing = Scheme::Packing::kCompressed,
                .code = code_of(*weights),
                .symmetric = weights->get("symmetric", true)};
  if (!scheme.symmetric && !is_integer(scheme.code)) {
    weights->reject("symmetric", "is false, which is not supported for floats");
  }
  read_strategy(*weights, scheme);
  read_format(group.has("format") ? group : settings, scheme);

  const Json* order = weights->find("actorder");
  scheme.reordered =
      order != nullptr && (*order == "group" || *order == "dynamic" || *order == true);
  if (const auto inputs = group.get<JsonFields>("input_activations")) {
    // NVFP4's activations are dynamic, but for one global scale.
    const bool has_global = inputs->get<std::string>("strategy", "") == "tensor_group";
    if (is_static(*inputs) || has_global) scheme.input_scale = Need::kRequired;
  }
  return scheme;
}

void check_tensors_keep_their_meaning(const JsonFields& settings) {
  if (const auto transforms = settings.get<JsonFields>("transform_config")) {
    const Json* groups = transforms->find("config_groups");
    if (groups != nullptr && !groups->empty()) {
      settings.reject("transform_config", "rotates the weights, which is not supported");
    }
  }
  if (const auto sparsity = settings.get<JsonFields>("sparsity_config")) {
    if (sparsity->get<std::string>("format", "dense") != "dense") {
      settings.reject("sparsity_config", "stores the weights sparsely, which is not supported");
    }
  }
}

}  // namespace

QuantConfig compressed_tensors_config(const JsonFields& settings) {
  check_tensors_keep_their_meaning(settings);
  QuantConfig quant_config{{"compressed-tensors"}};
  std::vector<SchemeRule> rules;
  if (const auto groups = settings.get<JsonFields>("config_groups")) {
    for (const std::string& name : groups->keys()) {
      const auto group = groups->require<JsonFields>(name);
      const std::optional<Scheme> scheme = scheme_of(group, settings);
      if (scheme && scheme->code == Code::kE4m3) quant_config.names = {"compressed-tensors", "fp8"};
      for (std::string& target : group.list<std::string>("targets")) {
        rules.push_back({Target(std::move(target)), scheme});
      }
    }
  }
  // Between patterns that match, the library goes by the alphabet.
  std::ranges::stable_sort(rules, {}, [](const SchemeRule& rule) { return rule.target.text(); });

  std::vector<Target> ignored;
  for (std::string& entry : settings.list<std::string>("ignore"))
    ignored.emplace_back(std::move(entry));
  quant_config.scheme_of = [rules, ignored](const Module& module) {
    using Match = Target::Match;
    std::optional<Scheme> scheme;
    for (const Target& target : ignored) {
      if (target.match(module) != Match::kNone) return scheme;
    }
    Match best = Match::kNone;
    for (const SchemeRule& rule : rules) {
      const Match match = rule.target.match(module);
      if (match > best) scheme = rule.scheme;
      best = std::max(best, match);
    }
    return scheme;
  };

  if (const auto cache = settings.get<JsonFields>("kv_cache_scheme")) {
    if (code_of(*cache) != Code::kE4m3)
      settings.reject("kv_cache_scheme", "is supported only as FP8");
    if (is_static(*cache)) quant_config.cache_scales = Need::kRequired;
  }
  return quant_config;
}

}  // namespace isoline::checkpoint
