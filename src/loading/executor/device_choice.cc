#include "loading/executor/device_choice.h"

#include "base/log.h"
#include "base/strings.h"
#include "collective/world.h"
#include "loading/executor/setup.h"

namespace isoline::loading {
namespace {

using Kind = backends::DeviceOptions::Kind;

// Fails as loading would, but takes no memory.
void rehearse(const ModelSource& source, const Options& options) {
  const MemoryEstimate before_opening(source, options);  // An op may have no kernel.
  const auto launch = options.parallel.ignores_launcher ? std::nullopt : collective::find_launch();
  const size_t tensor = launch ? launch->ranks / options.parallel.pipeline : 1;
  ShardPlacement placement = ShardPlacement::whole(options, std::max<size_t>(tensor, 1));
  if (launch) placement.ranks = {launch->rank, 1};
  placement.open_early();
  const size_t available = usable_memory(source, options, placement);
  check_fits(source, options, placement, available);
  // Without --max-model-len the context shrinks to what fits, which it says while loading.
  if (!options.max_model_len) return;
  const MemoryPlan plan({source, options, placement}, source.model.max_positions, options,
                        available);
}

}  // namespace

void choose_device(Options& options) {
  backends::find_device(options.device);
  if (options.activation_bits && options.device_traits().has_static_shapes) {
    log::info("--activation-bits has no effect: an accelerator multiplies in floats");
  }
}

void prefer_gpu(Options& options) {
  if (!options.device.is_automatic || options.device.kind != Kind::kCpu ||
      !backends::has_cuda_driver()) {
    return;
  }
  const ModelSource source(options, checkpoint::Contents::kHeaders);
  wanted_length(source.model.max_positions, options);  // No fault of the GPU's.
  options.device.kind = Kind::kCuda;
  try {
    rehearse(source, options);
  } catch (const Error& obstacle) {
    options.device.kind = Kind::kCpu;
    log::warning("using the CPU, and not the GPU: {}",
                 replace_all(obstacle.what(), "; use --device cpu", ""));
  }
}

}  // namespace isoline::loading
