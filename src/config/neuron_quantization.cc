#include "config/neuron_quantization.h"

#include "base/json_fields.h"
#include "config/engine_flags.h"
#include "config/values.h"

namespace isoline::config {
namespace {

using checkpoint::Code;
using checkpoint::Granularity;

constexpr const char* kModules = "modules_to_not_convert";

std::vector<std::string> read_modules(Text path) {
  const JsonFields file = JsonFields::read(path);
  const auto lists = file.get<JsonFields>("model", file);
  if (!lists.has(kModules)) lists.reject(kModules, "is missing");
  return lists.list<std::string>(kModules);
}

Flag cache_method_flag(Text name) {
  return {name, "METHOD", "",
          [](Text text) { parse_choice<bool>(text, {{"per_tensor_symmetric", true}}); }};
}

}  // namespace

Flags QuantizationFlags::flags() {
  return {
      {"--quantized", "", "Quantize the layers' weights as they load",
       [&](Text) { weights_ = true; }},
      {"--quantization-type", "TYPE", "per_tensor_symmetric (default) or per_channel_symmetric",
       [&](Text text) {
         recipe_.rule.granularity =
             parse_choice<Granularity>(text, {{"per_tensor_symmetric", Granularity::kTensor},
                                              {"per_channel_symmetric", Granularity::kChannel}});
       }},
      {"--quantization-dtype", "TYPE", "int8 (default) or f8e4m3",
       [&](Text text) {
         recipe_.rule.code =
             parse_choice<Code>(text, {{"int8", Code::kUint8}, {"f8e4m3", Code::kE4m3}});
       }},
      {"--modules-to-not-convert-file", "FILE", "JSON that lists the modules to leave alone",
       [&](Text text) { recipe_.keep = read_modules(text); }},
      moot_flag("--quantized-checkpoints-path", "PATH", "weights are quantized in memory"),
      {"--kv-cache-quant", "", "Keep the cache in FP8", [&](Text) { cache_ = true; }},
      {"--kv-quant-dtype", "TYPE", "float8_e4m3fn (default) or float8_e5m2",
       [&](Text text) {
         cache_type_ = parse_choice<DType>(
             text, {{"float8_e4m3fn", DType::kE4m3}, {"float8_e5m2", DType::kE5m2}});
       }},
      cache_method_flag("--k-quant-method"),
      cache_method_flag("--v-quant-method"),
      {"--kv-direct-cast", "", "", [&](Text) { direct_cast_ = true; }},
      {"--no-kv-direct-cast", "", "Divide by the checkpoint's scales before caching in FP8",
       [&](Text) { direct_cast_ = false; }},
  };
}

void QuantizationFlags::apply(loading::Options& options) const {
  if (weights_) {
    // As upstream: Neuron's FP8 ends at 240, and PyTorch centres a tensor's range on its codes.
    checkpoint::Rule& rule = options.recipe.emplace(recipe_).rule;
    if (rule.granularity == Granularity::kTensor) rule.top = 127.5F;
    if (rule.code == Code::kE4m3) rule.top = 240;
  }
  if (!cache_) return;
  options.kv_cache_dtype = cache_type_;
  options.stored_cache_scales = !direct_cast_;
}

}  // namespace isoline::config
