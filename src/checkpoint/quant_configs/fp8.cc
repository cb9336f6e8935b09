// The schemes that began with FP8: transformers' and vLLM's own, fbgemm's and ModelOpt's.

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>

#include "base/strings.h"
#include "checkpoint/quant_configs/quant_config.h"

namespace isoline::checkpoint {
namespace {

constexpr Scheme kFp8{Scheme::Packing::kBytes, Code::kE4m3};

Scheme modelopt_scheme(const JsonFields& settings) {
  const auto written = settings.require<std::string>("quant_algo");
  const std::string algorithm = ascii_lower(written);
  Scheme scheme = kFp8;
  if (algorithm == "fp8") {
    scheme.block_rows.reset();
    scheme.input_scale = Need::kRequired;
  } else if (algorithm == "fp8_pb_wo") {
    scheme.block_rows = scheme.group = 128;
  } else if (algorithm == "nvfp4" || algorithm == "w4a16_nvfp4") {
    scheme = {.packing = Scheme::Packing::kModelOpt,
              .code = Code::kE2m1,
              .group = group_size(settings, 16),
              .scales = Scheme::Scales::kTimesSecondary,
              .input_scale = Need::kOptional};
  } else if (algorithm != "fp8_per_channel_per_token") {
    settings.reject("quant_algo",
                    fmt::format("is '{}'; FP8, FP8_PER_CHANNEL_PER_TOKEN, FP8_PB_WO, NVFP4 and "
                                "mixtures of them are supported",
                                written));
  }
  return scheme;
}

// By the entry for the module, or else for the nearest one that holds it, such as mlp.experts.
std::optional<Scheme> listed_scheme(const JsonFields& layers, std::string_view module) {
  for (std::string_view name = module;; name = name.substr(0, name.rfind('.'))) {
    if (const auto entry = layers.get<JsonFields>(name)) {
      Scheme scheme = modelopt_scheme(*entry);
      scheme.may_be_plain = name != module;
      return scheme;
    }
    if (name.find('.') == name.npos) return std::nullopt;
  }
}

}  // namespace

QuantConfig fp8_config(const JsonFields& settings) {
  Scheme scheme = kFp8;
  scheme.block_rows.reset();
  if (settings.has("weight_block_size")) {
    read_block(settings, "weight_block_size", scheme);
    scheme.scale_name = "weight_scale_inv";
  }
  const auto format = settings.get<std::string>("fmt", "e4m3");
  if (format != "e4m3" && format != "float8_e4m3fn") {
    settings.reject("fmt", fmt::format("is '{}'; only e4m3 is supported", format));
  }
  const auto activations = settings.get<std::string>("activation_scheme", "dynamic");
  if (activations != "dynamic" && activations != "static") {
    settings.reject("activation_scheme",
                    fmt::format("is '{}', not static or dynamic", activations));
  }
  if (activations == "static") scheme.input_scale = Need::kRequired;

  auto skipped = settings.list<std::string>("ignored_layers");
  std::ranges::copy(settings.list<std::string>("modules_to_not_convert"), back_inserter(skipped));
  return {{"fp8"}, all_but(std::move(skipped), scheme)};
}

QuantConfig fbgemm_config(const JsonFields& settings) {
  return {{"fbgemm_fp8", "fp8"},
          all_but(settings.list<std::string>("modules_to_not_convert"), kFp8)};
}

QuantConfig modelopt_config(const JsonFields& outer) {
  const auto settings = outer.get<JsonFields>("quantization", outer);
  QuantConfig quant_config{{"modelopt", "modelopt_fp4", "modelopt_mixed"}};
  if (!settings.has("quant_algo")) {  // Only the cache is quantized.
    quant_config.scheme_of = [](const Module& /*module*/) { return std::nullopt; };
    return quant_config;
  }
  if (ascii_lower(settings.require<std::string>("quant_algo")) == "mixed_precision") {
    quant_config.scheme_of =
        [layers = settings.require<JsonFields>("quantized_layers")](const Module& module) {
          return listed_scheme(layers, module.name);
        };
    return quant_config;
  }

  const Scheme scheme = modelopt_scheme(settings);
  if (scheme.code == Code::kE4m3) quant_config.names.emplace_back("fp8");
  const auto globs =
      settings.list<std::string>(settings.has("ignore") ? "ignore" : "exclude_modules");
  std::vector<std::string> names = globs;
  std::erase_if(names, [](const std::string& glob) { return glob.find('*') != std::string::npos; });
  quant_config.scheme_of = [globs, others = all_but(names, scheme)](const Module& module) {
    const bool excluded = std::ranges::any_of(globs, [&](const std::string& glob) {
      return fnmatch(glob.c_str(), module.name.c_str(), 0) == 0;
    });
    return excluded ? std::nullopt : others(module);
  };
  return quant_config;
}

}  // namespace isoline::checkpoint
