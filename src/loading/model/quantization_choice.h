#pragma once

#include "checkpoint/quant_configs/quant_config.h"
#include "loading/options.h"

namespace isoline::loading {

// What --quantization NAME does to a checkpoint that is not quantized.
std::optional<graph::Recipe> recipe_named(std::string_view name);

// The options' quantization, in words that tell any two apart. Empty for none.
std::string quantization_asked(const Options& options);

// What to do to this graph as it loads, if anything. Fails if the options disagree with it.
std::optional<graph::Recipe> choose_recipe(const Options& options, const graph::Graph& graph,
                                           const checkpoint::QuantConfig& quant_config);

// An MTP head's guesses are checked, so it can have fewer bits than the model.
graph::Graph lightened(graph::Graph mtp_head, std::optional<graph::Recipe> recipe, DType dtype);

}  // namespace isoline::loading
