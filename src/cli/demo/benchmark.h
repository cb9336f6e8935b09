#pragma once

#include "cli/demo/options.h"
#include "cli/loaded_adapters.h"

namespace isoline::cli::demo {

// The prompt and output lengths that the benchmark uses.
struct BenchmarkShape {
  explicit BenchmarkShape(const Options& options);

  size_t prompt;
  size_t output;
};

// Prints and saves inference_demo's report, with its keys and formulas.
void run_benchmark(loading::Executor& executor, const Options& options,
                   const loading::SamplingParams& params, const LoadedAdapters& adapters);

}  // namespace isoline::cli::demo
