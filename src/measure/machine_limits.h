#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "backends/interface/backend.h"
#include "base/memory.h"
#include "base/thread_pool.h"

namespace isoline::measure {

// The kind of matmul that most of a model's weights go through.
struct Arithmetic {
  Arithmetic(const graph::Graph& graph, const backends::Rounding& rounding);
  std::string_view name() const;

  DType operands;
  std::optional<checkpoint::Code> integers;  // The weights' code, if they meet 8-bit inputs.
};

// Measures the host's limits. On a shared machine they change by the minute, so measure beside what
// they judge.
class LimitProbe {
 public:
  // Reads `bytes` of memory, which should be as much as a decoding step does: on a model that fits
  // the processor's cache, the cache is the limit.
  LimitProbe(const backends::cpu::Kernels& kernels, Arithmetic arithmetic, size_t bytes,
             ThreadPool& pool);

  backends::Limits measure() const;

 private:
  size_t multiply() const;

  const backends::cpu::Kernels& kernels_;
  Arithmetic arithmetic_;
  ThreadPool& pool_;
  size_t parts_;
  PageBuffer memory_;
};

}  // namespace isoline::measure
