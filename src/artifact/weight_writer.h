#pragma once

#include "artifact/staging_dir.h"
#include "base/thread_pool.h"
#include "checkpoint/weight_store.h"

namespace isoline::artifact {

struct PackingPlan {
  std::vector<checkpoint::Weight> matrices;  // For the CPU's kernels, in the order of their use.
  std::optional<DType> rounding;             // Of the plain ones.
  checkpoint::Catalog rest;                  // Stored row by row.
  size_t file_bytes = size_t{4} << 30U;      // A file is larger only if one matrix is.
  // Each is called for every matrix, if it is set, one call at a time. The pool may be busy.
  std::function<void(const checkpoint::Weight&)> before_reading;
  std::function<void(const checkpoint::Weight&)> after_reading;
};

// Format 2 added GGUF's codes, offsets and sub-scales, and format 3 rotated weights.
size_t oldest_format_for(const PackingPlan& plan);

// Writes the files of weights and their index, a few megabytes at a time.
FileRecords write_weights(const PackingPlan& plan, const StagingDir& staging, ThreadPool& pool);

// Fails unless a sample of each weight's rows reads back as it is in the plan.
void check_written(const PackingPlan& plan, const checkpoint::Catalog& written, ThreadPool& pool);

}  // namespace isoline::artifact
