#pragma once

#include "loading/model/model_source.h"

// What each of a model's graphs asks of the device.
namespace isoline::loading {

backends::BackendOptions language_options(const ModelSource& source, const Options& options,
                                          const backends::Capacity& capacity, size_t max_length);
backends::BackendOptions encoder_options(const ModelSource& source, const Options& options,
                                         const backends::Capacity& capacity);
// From the model's capacity. The draft's cache gets room for as many tokens.
backends::BackendOptions draft_options(const DraftSource& draft, backends::Capacity capacity);

// The type that a compiled model rounds the plain matrices of `source` to, if any.
std::optional<DType> rounding_of(const ModelSource& source);

}  // namespace isoline::loading
