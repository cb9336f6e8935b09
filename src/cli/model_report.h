#pragma once

#include "engine/loading/model_source.h"

namespace isoline::cli {

// What `isoline inspect --json` prints: sizes, formats, and the memory of the whole and of each
// rank.
Json describe_model(const engine::ModelSource& source, const engine::Options& options);

}  // namespace isoline::cli
