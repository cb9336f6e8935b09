#pragma once

#include "loading/model/model_source.h"

namespace isoline::cli {

// What `isoline inspect --json` prints: sizes, formats, and the memory of the whole and of each
// rank.
Json describe_model(const loading::ModelSource& source, const loading::Options& options);

}  // namespace isoline::cli
