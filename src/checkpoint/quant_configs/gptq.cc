// The schemes of `qweight`, `qzeros` and `scales`: GPTQ, AWQ, and AutoRound, which writes both.

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "base/strings.h"
#include "checkpoint/quant_configs/name_pattern.h"
#include "checkpoint/quant_configs/quant_config.h"

namespace isoline::checkpoint {
namespace {

constexpr Scheme kGptq{
    .packing = Scheme::Packing::kGptq, .code = Code::kUint4, .group = 128, .scale_name = "scales"};

// `scheme` with whatever `settings` say of it, be they the whole config or one module's.
Scheme overridden(Scheme scheme, const JsonFields& settings) {
  scheme.code = integer_code(settings, "bits", bits_of(scheme.code));
  scheme.group = group_size(settings, scheme.group);
  scheme.symmetric = settings.get("sym", scheme.symmetric);
  scheme.reordered = settings.get("desc_act", scheme.reordered);
  return scheme;
}

struct Override {
  NamePattern pattern;
  std::optional<Scheme> scheme;
};

const Override* first_match(const std::vector<Override>& overrides, const Module& module) {
  const auto found = std::ranges::find_if(
      overrides, [&](const Override& each) { return each.pattern.matches(module.name); });
  return found == overrides.end() ? nullptr : &*found;
}

std::optional<Scheme> auto_round_scheme(const Scheme& base, const JsonFields& settings) {
  if (settings.get<int64_t>("bits", 0) >= 16) return std::nullopt;
  const auto type = settings.get<std::string>("data_type", "int");
  if (!type.starts_with("int") || type.ends_with("_dq")) {
    settings.reject("data_type", fmt::format("is '{}'; only int is supported", type));
  }
  return overridden(base, settings);
}

std::vector<std::string> quantized_blocks(const JsonFields& settings) {
  const char* key =
      settings.has("block_name_to_quantize") ? "block_name_to_quantize" : "to_quant_block_names";
  std::vector<std::string> prefixes;
  for (const std::string& entry : settings.list<std::string>(key)) {
    for (const auto part : std::views::split(entry, ',')) {
      prefixes.emplace_back(trim({part.begin(), part.end()}));
    }
  }
  return prefixes;
}

}  // namespace

QuantConfig gptq_config(const JsonFields& settings) {
  const char* key = settings.has("checkpoint_format") ? "checkpoint_format" : "format";
  const auto format = settings.get<std::string>(key, "gptq");
  if (format != "gptq" && format != "gptq_v2") {
    settings.reject(key, fmt::format("is '{}'; gptq and gptq_v2 are supported", format));
  }
  if (settings.get("is_marlin_format", false))
    settings.reject("is_marlin_format", "is not supported");
  if (const auto word = settings.get<std::string>("pack_dtype", "int32"); word != "int32") {
    settings.reject("pack_dtype", fmt::format("is '{}'; only int32 is supported", word));
  }
  for (const char* changes_meaning : {"rotation", "adapter"}) {
    if (settings.has(changes_meaning)) settings.reject(changes_meaning, "is not supported");
  }
  Scheme scheme = overridden(kGptq, settings);
  scheme.zeros_less_one = format == "gptq";
  scheme.may_be_plain = settings.has("modules_in_block_to_quantize");

  std::vector<Override> overrides;
  if (const auto dynamic = settings.get<JsonFields>("dynamic")) {
    for (const std::string& rule : dynamic->keys()) {
      const bool skips = rule.starts_with("-:");
      overrides.push_back(
          {{rule.substr(skips || rule.starts_with("+:") ? 2 : 0), NamePattern::Anchor::kStart}});
      if (!skips) overrides.back().scheme = overridden(scheme, dynamic->require<JsonFields>(rule));
    }
  }
  return {{"gptq", "gptq_marlin", "auto_gptq", "marlin", "moe_wna16"},
          [scheme, overrides,
           head = settings.get("lm_head", false)](const Module& module) -> std::optional<Scheme> {
            if (module.role == Module::Role::kEmbedding) return std::nullopt;
            if (module.role == Module::Role::kHead && !head) return std::nullopt;
            const Override* own = first_match(overrides, module);
            return own != nullptr ? own->scheme : scheme;
          }};
}

QuantConfig awq_config(const JsonFields& settings) {
  const char* key = settings.has("version") ? "version" : "format";
  if (const auto version = settings.get<std::string>(key, "gemm"); ascii_lower(version) != "gemm") {
    settings.reject(key, fmt::format("is '{}'; only AWQ's gemm layout is supported", version));
  }
  Scheme scheme = overridden(kGptq, settings);
  scheme.packing = Scheme::Packing::kAwq;
  scheme.symmetric = !settings.get("zero_point", true);
  return {{"awq", "awq_marlin", "auto_awq", "marlin", "moe_wna16"},
          all_but(settings.list<std::string>("modules_to_not_convert"), scheme)};
}

QuantConfig auto_round_config(const JsonFields& settings) {
  const auto packing = settings.get<std::string>(
      settings.has("packing_format") ? "packing_format" : "backend", "auto");
  Scheme base = kGptq;
  if (packing == "auto" || packing == "auto_round:auto_gptq" || packing == "auto_round:gptq") {
    base.zeros_less_one = true;
  } else if (packing == "auto_round:auto_awq" || packing == "auto_round:awq") {
    base.packing = Scheme::Packing::kAwq;
  } else if (packing != "auto_round" && packing != "auto_round:gptqmodel") {
    settings.reject("packing_format", fmt::format("is '{}', which is not supported", packing));
  }
  if (settings.has("rotation_config")) settings.reject("rotation_config", "is not supported");
  const std::optional<Scheme> scheme = auto_round_scheme(base, settings);

  std::map<std::string, std::optional<Scheme>> exact;
  std::vector<Override> overrides;
  if (const auto extra = settings.get<JsonFields>("extra_config")) {
    for (const std::string& name : extra->keys()) {
      exact[name] = auto_round_scheme(scheme.value_or(base), extra->require<JsonFields>(name));
      if (name.find_first_of("*+?^$|()[\\") == std::string::npos) continue;
      overrides.push_back({{name, NamePattern::Anchor::kNone}, exact[name]});
    }
  }
  return {{"auto-round", "inc"},
          [scheme, exact, overrides,
           blocks = quantized_blocks(settings)](const Module& module) -> std::optional<Scheme> {
            if (exact.contains(module.name)) {
              // AutoRound lists a head that it was asked to quantize, whether or not it did.
              std::optional<Scheme> own = exact.at(module.name);
              if (own) own->may_be_plain = module.role == Module::Role::kHead;
              return own;
            }
            if (const Override* own = first_match(overrides, module)) return own->scheme;
            const bool in_block =
                blocks.empty() || std::ranges::any_of(blocks, [&](const std::string& prefix) {
                  return module.name.starts_with(prefix);
                });
            return in_block && module.role == Module::Role::kProjection ? scheme : std::nullopt;
          }};
}

}  // namespace isoline::checkpoint
