#include "loading/model/quantization_choice.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace isoline::loading {

using checkpoint::Code;
using checkpoint::Granularity;

std::optional<graph::Recipe> recipe_named(std::string_view name) {
  if (name == "fp8") return graph::Recipe{{Code::kE4m3, Granularity::kChannel}};
  if (name == "int8") return graph::Recipe{{Code::kUint8, Granularity::kRotated}, true};
  if (name == "int4") return graph::Recipe{{Code::kUint4, Granularity::kRotated}, true};
  return std::nullopt;
}

std::string quantization_asked(const Options& options) {
  if (options.quantization || !options.recipe) return options.quantization.value_or("");
  const auto& [rule, vocabulary, keep] = *options.recipe;
  return fmt::format("{} per {}{}{}", rule.code == Code::kE4m3 ? "f8e4m3" : "int8",
                     rule.granularity == Granularity::kTensor ? "tensor" : "channel",
                     keep.empty() ? "" : " but for ", fmt::join(keep, ", "));
}

// Stored codes are never quantized again, so on such a checkpoint the options can only agree.
std::optional<graph::Recipe> choose_recipe(const Options& options, const graph::Graph& graph,
                                           const checkpoint::QuantConfig& quant_config) {
  const std::optional<std::string>& name = options.quantization;
  std::optional<graph::Recipe> recipe = name ? recipe_named(*name) : options.recipe;
  const bool names_quant_config = name && std::ranges::count(quant_config.names, *name) > 0;
  for (const graph::Weight& matrix : graph::matrices_of(graph)) {
    if (!matrix.quantization()) continue;
    if (names_quant_config || (!name && !recipe)) return std::nullopt;
    if (recipe && recipe->rule.code == matrix.quantization()->code &&
        (!name || quant_config.names.empty())) {
      log::info("the checkpoint is quantized already, and is served as it is");
      return std::nullopt;
    }
    fail("{} disagrees with the checkpoint, which is quantized already{}: {} is {}; leave it out",
         name ? "--quantization " + *name : "--quantized",
         quant_config.names.empty() ? "" : " by " + quant_config.names[0], matrix.name(),
         matrix.format());
  }
  if (name && !recipe && !names_quant_config) {
    fail(
        "--quantization {} needs a checkpoint in that format, and this one is not quantized; fp8, "
        "int8 and int4 can be made as it loads",
        *name);
  }
  return recipe;
}

graph::Graph lightened(graph::Graph mtp_head, std::optional<graph::Recipe> recipe, DType dtype) {
  const auto is_quantized = [](const graph::Weight& each) {
    return each.quantization().has_value();
  };
  if (std::ranges::any_of(graph::matrices_of(mtp_head), is_quantized)) return mtp_head;
  if (!recipe && dtype != DType::kF32) recipe = recipe_named("int8");
  return recipe ? graph::quantize(std::move(mtp_head), *recipe) : mtp_head;
}

}  // namespace isoline::loading
