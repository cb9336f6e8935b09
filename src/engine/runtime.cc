#include "engine/runtime.h"

#include "backends/cpu/backend.h"
#include "backends/reference/backend.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/stopwatch.h"

namespace isoline::engine {

Runtime::Runtime(Options options)
    : options_(std::move(options)),
      source_(options_),
      language_(source_, options_),
      pool_(options_.threads ? *options_.threads : usable_cores()),
      plan_(Demand(source_, options_), source_.model.max_positions, options_, available_memory()) {
  const Stopwatch stopwatch;
  const graph::Graph& graph = source_.model.graph;
  const bool reference = options_.device == Device::kReference;
  backend_ =
      reference
          ? backends::reference::make_backend(graph, pool_)
          : backends::cpu::make_backend(
                graph, {source_.dtype, plan_.capacity, backends::cpu::select_kernels()}, pool_);

  log::info("model: {} ({}, {}{}), loaded in {:.2f} s", options_.model, source_.model.family,
            name_of(reference ? DType::kF32 : source_.dtype),
            options_.dummy_weights ? ", dummy weights" : "", stopwatch.seconds());
  if (!source_.set_aside.empty()) {
    const auto& [name, reason] = *source_.set_aside.begin();
    log::info("tensors set aside: {}, such as {} ({})", source_.set_aside.size(), name, reason);
  }
  log::info("device: {}, {} threads", backend_->describe(), pool_.size());
  log::info("memory: {} of weights; the cache may grow to {} ({} tokens); longest sequence {}",
            format_bytes(plan_.footprint.weights),
            format_bytes(plan_.capacity.blocks * plan_.footprint.per_block),
            plan_.capacity.blocks * backends::kBlockTokens, plan_.max_model_len);
}

}  // namespace isoline::engine
