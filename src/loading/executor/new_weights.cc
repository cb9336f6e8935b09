#include "loading/executor/new_weights.h"

#include <algorithm>

#include "base/error.h"
#include "base/memory.h"

namespace isoline::loading {
namespace {

// All that the memory plan and the reading of requests depend on.
void check_same_shape(const ServedModel& served, const ModelSource& next) {
  const ModelSource& now = served.source();
  if (next.model.family != now.model.family)
    fail("it is a {} model, and a {} model is being served", next.model.family, now.model.family);
  if (next.model.max_positions != now.model.max_positions) {
    fail("it has {} positions, and the served model has {}", next.model.max_positions,
         now.model.max_positions);
  }
  const std::vector<graph::Weight> old_matrices = all_matrices(now);
  const std::vector<graph::Weight> new_matrices = all_matrices(next);
  if (new_matrices.size() != old_matrices.size()) {
    fail("it has {} matrices, and the served model has {}", new_matrices.size(),
         old_matrices.size());
  }
  const auto describe = [](const graph::Weight& matrix) {
    return fmt::format("{} of {} by {}{}", matrix.name(), matrix.rows(), matrix.columns(),
                       matrix.quantization() ? " in " + matrix.format() : "");
  };
  const auto [ours, theirs] =
      std::ranges::mismatch(old_matrices, new_matrices, {}, describe, describe);
  if (ours != old_matrices.end())
    fail("it has {}, where the served model has {}", describe(*theirs), describe(*ours));

  const auto cache_of = [&](const ModelSource& source) {
    const backends::Footprint footprint = MemoryEstimate(source, served.options()).footprint;
    std::vector<std::optional<size_t>> layout{footprint.per_block, footprint.state_blocks};
    for (const graph::CacheGroup& group : source.model.graph.cache_groups)
      layout.push_back(group.window);
    return layout;
  };
  if (next.pooling || cache_of(next) != cache_of(now))
    fail("its KV cache is not laid out as the served model's");
}

}  // namespace

ServedModel open_new_weights(const ServedModel& served, const std::string& folder) {
  if (served.source().pooling) fail("only a model that generates can take new weights");
  std::error_code error;
  if (!std::filesystem::is_directory(folder, error))
    fail("it is not a folder on the server's machine");
  Options options = served.options();
  options.model = folder;
  options.dummy_weights = false;
  options.dtype = served.source().dtype;  // A trainer may save more bits than are served.
  options.self_check = std::max(options.self_check, verify::Depth::kQuick);
  ModelSource source(options);
  check_same_shape(served, source);
  const auto loaded = std::make_shared<const LoadedModel>(std::move(source), options,
                                                          served.loaded()->input_processor);
  return {options, loaded, served.plan()};
}

}  // namespace isoline::loading
