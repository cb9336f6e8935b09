#pragma once

#include "loading/executor/shard_placement.h"
#include "loading/model/backend_options.h"

namespace isoline::loading {

// The longest sequence. Fails if more is asked for than the model has.
size_t wanted_length(size_t max_positions, const Options& options);

// What one process needs for this model and these options, with no cache yet.
struct MemoryEstimate {
  // An encoder's part is in the footprint. It gets room for the largest encoder input that the
  // context has, or for as large a one as takes half the memory that the weights leave.
  MemoryEstimate(const ModelSource& source, const Options& options,
                 const ShardPlacement& placement);
  // For the whole model on one rank.
  MemoryEstimate(const ModelSource& source, const Options& options)
      : MemoryEstimate(source, options, {make_device(options.device)}) {}

  backends::Capacity capacity;
  backends::Footprint footprint;
  backends::Capacity encoder;
  bool fills_gpus;
};

// Fails unless the model and the least of caches fit. Gives the size needed, and what would fit.
void check_fits(const ModelSource& source, const Options& options, const ShardPlacement& placement,
                size_t available);

// The command that spreads the model over the machines that the options imply.
std::string launch_line(const Options& options);

// How the available memory is spent.
struct MemoryPlan {
  // Fails, with the numbers, if the model or the length asked for does not fit.
  MemoryPlan(const MemoryEstimate& estimate, size_t max_positions, const Options& options,
             size_t available);

  backends::Capacity capacity;
  backends::Footprint footprint;
  backends::Capacity encoder;
  size_t max_model_len;
  size_t left_over = 0;  // Bytes on the host, once the cache is full.
};

}  // namespace isoline::loading
