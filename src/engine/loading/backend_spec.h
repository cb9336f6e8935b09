#pragma once

#include "backends/cpu/backend.h"
#include "backends/pjrt/backend.h"
#include "engine/loading/model_source.h"

namespace isoline::engine {

backends::cpu::Options cpu_options(const ModelSource& source, const Options& options,
                                   const backends::Capacity& capacity);

// The draft gets as many blocks as the model.
backends::cpu::Options cpu_options(const DraftSource& draft, backends::Capacity capacity);

// All that it takes to make a backend for one graph, on the options' device.
struct BackendSpec {
  static BackendSpec language(const ModelSource& source, const Options& options,
                              const backends::Capacity& capacity, size_t max_length);
  static BackendSpec tower(const ModelSource& source, const Options& options,
                           const backends::Capacity& capacity);

  backends::pjrt::Options pjrt() const {
    return {cpu.dtype, cpu.cache, cpu.capacity, buckets, adapter_rank};
  }
  backends::Footprint footprint(const graph::Graph& graph) const;

  Device device;
  backends::cpu::Options cpu;
  backends::pjrt::Buckets buckets;
  size_t adapter_rank;
};

// The type that `source` rounds its plain matrices to, if any.
std::optional<DType> rounding_of(const ModelSource& source);

}  // namespace isoline::engine
