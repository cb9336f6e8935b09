#pragma once

#include <filesystem>

#include "loading/options.h"
#include "models/model.h"
#include "models/pooling.h"

// What a model's config.json comes to, under the options.
namespace isoline::loading {

// With --hf-overrides applied, and without an encoder that is not wanted.
JsonFields read_config(const Files& files, const Options& options);

DType declared_dtype(const JsonFields& outer);
// Goes by the tensors rather than the config, so that `auto` never rounds a weight.
DType stored_dtype(const models::Model& model, const JsonFields& config);

// None if the model is to generate.
std::optional<models::Pooling> choose_pooling(const JsonFields& config, const Files& files,
                                              const Options& options, bool compiled_to_pool);

}  // namespace isoline::loading
