#include "checkpoint/quant_configs/quant_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/strings.h"

namespace isoline::checkpoint {
namespace {

constexpr int64_t kMaxGroup = int64_t{1} << 24U;

// gpt-oss's, which concerns only its experts.
QuantConfig mxfp4_config(const JsonFields& /*settings*/) {
  const auto scheme_of = [](const Module& module) -> std::optional<Scheme> {
    if (!has_dotted_part(module.name, "experts")) return std::nullopt;
    return Scheme{.packing = Scheme::Packing::kCompressed,
                  .code = Code::kE2m1,
                  .group = 32,
                  .scales = Scheme::Scales::kExponents};
  };
  return {{"mxfp4", "gpt_oss_mxfp4"}, scheme_of};
}

QuantConfig quant_config_of(const JsonFields& settings) {
  static const std::map<std::string, QuantConfig (*)(const JsonFields&)> kMethods{
      {"auto-round", auto_round_config},
      {"awq", awq_config},
      {"compressed-tensors", compressed_tensors_config},
      {"fbgemm_fp8", fbgemm_config},
      {"fp8", fp8_config},
      {"gptq", gptq_config},
      {"modelopt", modelopt_config},
      {"mxfp4", mxfp4_config},
  };
  if (!settings.has("quant_method") && settings.has("quant_algo")) {
    return modelopt_config(settings);
  }
  const auto method = ascii_lower(settings.require<std::string>("quant_method"));
  if (kMethods.contains(method)) return kMethods.at(method)(settings);
  if (method == "intel/auto-round" || method == "auto_round") return auto_round_config(settings);
  std::vector<std::string_view> known;
  for (const auto& [name, read] : kMethods) known.push_back(name);
  settings.reject(
      "quant_method",
      fmt::format("is '{}'; the supported methods are {}, and -q quantizes a checkpoint of floats",
                  method, fmt::join(known, ", ")));
}

}  // namespace

QuantConfig read_quant_config(const JsonFields& config, const Files& files) {
  if (config.has("quantization")) {
    config.reject("quantization", "is set, as MLX does; its checkpoints are not supported");
  }
  for (const JsonFields& section : {config, config.get("text_config", config)}) {
    for (const char* key : {"quantization_config", "compression_config"}) {
      if (section.has(key)) return quant_config_of(section.require<JsonFields>(key));
    }
  }
  if (files.has(kModelOptFile)) return modelopt_config(files.read_json(kModelOptFile));
  if (files.has(kGptqFile)) {
    const JsonFields settings = files.read_json(kGptqFile);
    return settings.has("quant_method") ? quant_config_of(settings) : gptq_config(settings);
  }
  return {};
}

Code integer_code(const JsonFields& settings, std::string_view key, int64_t fallback) {
  const int64_t bits = settings.get(key, fallback);
  if (bits != 4 && bits != 8) {
    settings.reject(key, fmt::format("is {}; only 4 and 8 bits are supported", bits));
  }
  return bits == 4 ? Code::kUint4 : Code::kUint8;
}

std::optional<size_t> group_size(const JsonFields& settings, std::optional<size_t> fallback) {
  const std::optional<int64_t> size = settings.get<int64_t>("group_size");
  if (!size) return fallback;
  if (size == -1) return std::nullopt;
  if (size < 1 || size > kMaxGroup) {
    settings.reject("group_size",
                    fmt::format("must be -1, or between 1 and {}; not {}", kMaxGroup, *size));
  }
  return *size;
}

void read_block(const JsonFields& settings, std::string_view key, Scheme& scheme) {
  const auto block = settings.list<int64_t>(key);
  if (block.size() != 2 || std::ranges::min(block) < 1 || std::ranges::max(block) > kMaxGroup) {
    settings.reject(key, fmt::format("must be two sizes between 1 and {}", kMaxGroup));
  }
  scheme.block_rows = block[0];
  scheme.group = block[1];
}

// Tools match these lists by prefix, by suffix or by substring. Only where all agree is it settled.
std::function<std::optional<Scheme>(const Module&)> all_but(std::vector<std::string> skipped,
                                                            Scheme scheme) {
  return [skipped = std::move(skipped), scheme](const Module& module) -> std::optional<Scheme> {
    if (module.role == Module::Role::kEmbedding) return std::nullopt;
    Scheme result = scheme;
    result.may_be_plain = result.usually_plain = module.role == Module::Role::kHead;
    for (const std::string& entry : skipped) {
      if (has_dotted_part(module.name, entry)) return std::nullopt;
      result.may_be_plain |= module.name.find(entry) != std::string::npos ||
                             entry.find_first_of("*\\") != std::string::npos;
    }
    return result;
  };
}

}  // namespace isoline::checkpoint
