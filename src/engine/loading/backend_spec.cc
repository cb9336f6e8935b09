#include "engine/loading/backend_spec.h"

#include "backends/cpu/precision.h"
#include "backends/reference/backend.h"

namespace isoline::engine {
namespace {

using backends::pjrt::Buckets;

BackendSpec spec_of(const ModelSource& source, const Options& options,
                    const backends::Capacity& capacity) {
  return {options.device, cpu_options(source, options, capacity), Buckets(),
          options.lora.enabled ? options.lora.max_rank : 0};
}

}  // namespace

backends::cpu::Options cpu_options(const ModelSource& source, const Options& options,
                                   const backends::Capacity& capacity) {
  return {.dtype = source.dtype,
          .capacity = capacity,
          .kernels = backends::cpu::select_kernels(),
          .cache = options.kv_cache_dtype,
          .activation_bits = options.activation_bits};
}

backends::cpu::Options cpu_options(const DraftSource& draft, backends::Capacity capacity) {
  capacity.state_blocks = 0;
  return {.dtype = draft.dtype, .capacity = capacity, .kernels = backends::cpu::select_kernels()};
}

BackendSpec BackendSpec::language(const ModelSource& source, const Options& options,
                                  const backends::Capacity& capacity, size_t max_length) {
  BackendSpec spec = spec_of(source, options, capacity);
  if (spec.device != Device::kPjrt) return spec;
  backends::Capacity prefill = capacity;
  prefill.tokens = std::min(capacity.tokens, options.max_prompt_length.value_or(SIZE_MAX));
  spec.buckets =
      Buckets::for_text(options.accelerator.buckets, prefill, options.max_num_seqs, max_length);
  return spec;
}

BackendSpec BackendSpec::tower(const ModelSource& source, const Options& options,
                               const backends::Capacity& capacity) {
  BackendSpec spec = spec_of(source, options, capacity);
  // A tower's keys and values last only for a layer, so FP8 would save nothing.
  spec.cpu.cache.reset();
  if (spec.device == Device::kPjrt) {
    spec.buckets = Buckets::for_encoder(options.accelerator.buckets, capacity);
  }
  return spec;
}

backends::Footprint BackendSpec::footprint(const graph::Graph& graph) const {
  switch (device) {
    case Device::kReference: return backends::reference::footprint(graph, cpu.capacity);
    case Device::kPjrt: return backends::pjrt::footprint(graph, pjrt());
    default: return backends::cpu::footprint(graph, cpu);
  }
}

std::optional<DType> rounding_of(const ModelSource& source) {
  return backends::cpu::Precision(cpu_options(source, {}, {})).rounding().weights;
}

}  // namespace isoline::engine
