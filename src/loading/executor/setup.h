#pragma once

#include "loading/executor/ranks.h"

// What every process does before it loads its weights, whichever its rank.
namespace isoline::loading {

// What the flags let the model take of the memory that is available.
size_t usable_memory(const ModelSource& source, const Options& options,
                     const ShardPlacement& placement);

// A model that is too large is refused before it is downloaded.
ModelSource open_if_it_fits(const Options& options, const ShardPlacement& placement);

MemoryPlan plan_memory(const ModelSource& source, const Options& options, Ranks& ranks);

// For the language model. Its cache has spare blocks at the end, in which adapters are checked.
backends::BackendOptions planned_options(const ModelSource& source, const Options& options,
                                         const MemoryPlan& plan);

}  // namespace isoline::loading
