#include "loading/executor/startup_log.h"

#include <fmt/format.h>

#include <set>

#include "backends/interface/quant_blocks.h"
#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/packing.h"
#include "loading/model/identity.h"

namespace isoline::loading {
namespace {

void log_quantization(const graph::Graph& graph, const backends::Rounding& rounding) {
  std::set<std::string> parts;
  for (const graph::Weight& matrix : graph::matrices_of(graph)) {
    if (!matrix.quantization()) continue;
    const bool rounds =
        rounding.terms > 0 && backends::quantizes_activations(matrix.quantization()->code);
    parts.insert(matrix.format() +
                 (rounds ? fmt::format(", with {}-bit activations", 8 * rounding.terms) : ""));
  }
  if (!parts.empty()) log::info("quantized weights: {}", fmt::join(parts, "; "));
  if (is_float8(rounding.cache) && !graph.caches.empty()) {
    log::info("quantized cache: {}, with {}", name_of(rounding.cache),
              graph.caches[0].scales.keys.empty() ? "scales of 1" : "the checkpoint's scales");
  }
  if (rounding.cache == DType::kInt8 && !graph.caches.empty())
    log::info("quantized cache: int8, with a scale for each token and head");
}

void log_mapping(const ModelSource& source, const ShardPlacement& placement) {
  const std::vector<graph::Weight> matrices = all_matrices(source);
  const size_t repacked = placement.device->count_repacked(matrices, {source.dtype});
  const bool is_sharded = placement.layout.tensor > 1;
  const bool in_place = std::ranges::any_of(matrices, [](const graph::Weight& matrix) {
    return matrix.packing() != nullptr && matrix.packing()->in_place;
  });
  if (repacked > 0) {
    log::info(
        "repacking {} of {} matrices, whose layout does not suit these kernels or flags; compiling "
        "the folder again would spare that",
        repacked, matrices.size());
  }
  if (repacked == matrices.size()) return;
  log::info("compiled by isoline {}; its weights are {}{}", source.compiled->release,
            in_place ? "mapped" : "copied",
            in_place && is_sharded ? ", but for shares that are not whole panels" : "");
}

void log_speculation(const Options& options) {
  using enum SpeculationOptions::Method;
  const SpeculationOptions& speculation = options.speculation;
  if (speculation.method == kNone || (speculation.method == kNgram && !speculation.drafts)) return;
  if (!options.speculates_by(speculation.method)) {
    log::info("speculation has no effect: an accelerator's replies would change with it");
    return;
  }
  const std::string own = speculation.method == kMtp ? "mtp" : "ngram";
  log::info("speculation: up to {} drafts from {}", speculation.most_drafts(),
            speculation.method == kDraftModel ? speculation.model : own);
}

}  // namespace

void log_startup(Executor& executor, double seconds) {
  const Options& options = executor.options();
  const ModelSource& source = executor.source();
  const MemoryPlan& plan = executor.plan();
  const DType cache = executor.backend().rounding().cache;  // The reference ignores --dtype.
  log::info("model: {} ({}, {}{}), loaded in {:.2f} s", options.model, source.model.family,
            name_of(is_8_bit(cache) ? source.dtype : cache),
            is_dummy(source) ? ", dummy weights" : "", seconds);
  if (source.compiled && options.device_traits().uses_host_memory) {
    log_mapping(source, executor.placement());
  }
  log_quantization(source.model.graph, executor.backend().rounding());
  if (!source.set_aside.empty()) {
    const auto& [name, reason] = *source.set_aside.begin();
    log::info("tensors set aside: {}, such as {} ({})", source.set_aside.size(), name, reason);
  }
  log::info("device: {}", executor.device());
  const backends::Device& device = *executor.placement().device;
  if (const auto advice = device.advice({source.dtype})) log::info("{}", *advice);
  if (const auto programs = device.describe_programs()) log::info("programs: {}", *programs);
  log::info("memory: {} of weights; the cache may grow to {} ({} tokens); longest sequence {}",
            format_bytes(plan.footprint.weights),
            format_bytes(plan.capacity.blocks * plan.footprint.per_block),
            plan.capacity.cached_tokens(), plan.max_model_len);
  if (const size_t held = plan.capacity.blocks_for(plan.max_model_len);
      held < plan.capacity.table_size(plan.max_model_len)) {
    log::info("sliding windows free what they have passed, so the longest sequence takes only {}",
              format_bytes(held * plan.footprint.per_block));
  }
  if (plan.footprint.on_host > 0) {
    log::info("experts: {} stay on the CPU", format_bytes(plan.footprint.on_host));
  }
  if (const EncoderRunner* encoder = executor.encoder())
    log::info("vision: an image may have up to {} tokens", encoder->max_tokens());
  if (plan.capacity.state_blocks > 0) {
    log::info("recurrent state: {} of that cache for each sequence, and for each snapshot",
              format_bytes(plan.capacity.state_blocks * plan.footprint.per_block));
  }
  log_speculation(options);
}

}  // namespace isoline::loading
