#include "loading/executor/setup.h"

#include "base/log.h"
#include "base/machine.h"
#include "checkpoint/file_names.h"

namespace isoline::loading {
namespace {

// If every resident adapter has the highest rank, on every projection. Each rank of a stage holds
// all of its down projections.
size_t adapter_bytes(const ModelSource& source, const LoraOptions& lora,
                     const ShardPlacement& placement) {
  size_t per_rank = 0;
  for (const graph::Node* node : graph::all_nodes(source.model.graph)) {
    const auto* linear = node->as<graph::Linear>();
    if (linear != nullptr && node->layer)
      per_rank += linear->weight.rows() + placement.layout.tensor * linear->weight.columns();
  }
  per_rank = per_rank * placement.ranks.count / placement.layout.ranks();
  return lora.enabled ? lora.resident() * lora.max_rank * per_rank * size_of(source.dtype) : 0;
}

// An executable is code, so one from the hub needs the user's trust.
void offer_programs(const ModelSource& source, const Options& options, backends::Device& device) {
  const std::filesystem::path folder = source.files().location() / checkpoint::kProgramsFolder;
  if (!device.traits().has_static_shapes || !source.compiled || !exists(folder)) return;
  if (options.device.trusts_hub || source.files().location() == options.model) {
    device.offer_programs(folder);
  } else {
    log::info("the model's own executables are not used without --trust-remote-code");
  }
}

}  // namespace

size_t usable_memory(const ModelSource& source, const Options& options,
                     const ShardPlacement& placement) {
  const size_t available = placement.available_memory();
  if (options.may_outgrow_memory)
    return available + MemoryEstimate(source, options).footprint.weights;
  if (!options.memory_share() || options.kv_cache_memory_bytes) return available;
  const double asked = *options.memory_share();
  const size_t share = std::min(
      available, placement.devices
                     ? static_cast<size_t>(asked * static_cast<double>(placement.devices->total))
                     : memory_left_in_share(asked / static_cast<double>(placement.neighbours)));
  return share - std::min(share, adapter_bytes(source, options.lora, placement));
}

// The config gives an estimate at no cost, and only if that is too large are the headers of the
// files fetched to be sure.
ModelSource open_if_it_fits(const Options& options, const ShardPlacement& placement) {
  const auto veto = [&](const checkpoint::Folder& folder) {
    const size_t available = placement.available_memory();
    Options guess = options;
    guess.model = folder.path;
    guess.dummy_weights = true;
    guess.quantization.reset();
    guess.recipe.reset();
    guess.kv_cache_dtype.reset();
    guess.speculation = {};
    // The config of a compiled model or of GGUF does not say how it is quantized.
    if (!folder.gguf && !exists(folder.path / checkpoint::kManifestFile) &&
        MemoryEstimate(ModelSource(guess), guess, placement).footprint.weights <= available) {
      return;
    }
    check_fits(ModelSource(options, checkpoint::Contents::kHeaders), options, placement, available);
  };
  ModelSource source(options, checkpoint::Contents::kWeights, veto);
  check_fits(source, options, placement, usable_memory(source, options, placement));
  return source;
}

MemoryPlan plan_memory(const ModelSource& source, const Options& options, Ranks& ranks) {
  ranks.check_alike(source, options);
  offer_programs(source, options, ranks.device());
  const ShardPlacement& placement = ranks.placement();
  const MemoryEstimate estimate(source, options, placement);
  const size_t usable = usable_memory(source, options, placement);
  const size_t shared = std::min(usable, estimate.footprint.weights);
  return ranks.agree_on({estimate, source.model.max_positions, options,
                         shared + (usable - shared) / placement.replicas});
}

backends::BackendOptions planned_options(const ModelSource& source, const Options& options,
                                         const MemoryPlan& plan) {
  backends::Capacity capacity = plan.capacity;
  if (options.lora.enabled) capacity.blocks += capacity.blocks_for(1);
  return language_options(source, options, capacity, plan.max_model_len);
}

}  // namespace isoline::loading
