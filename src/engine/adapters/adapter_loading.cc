#include "engine/adapters/adapter_loading.h"

#include <algorithm>

#include "base/strings.h"
#include "graph/bind_adapter.h"
#include "verify/adapter_check.h"

namespace isoline::engine {
namespace {

checkpoint::HeldTensors extract_tower(checkpoint::HeldTensors& tensors) {
  checkpoint::HeldTensors tower;
  for (auto next = tensors.begin(); next != tensors.end();) {
    const auto tensor = next++;
    if (has_dotted_part(tensor->first, "visual")) tower.insert(tensors.extract(tensor));
  }
  return tower;
}

std::shared_ptr<const backends::LoadedAdapter> load_language(Runtime& runtime,
                                                             const graph::Adapter& adapter,
                                                             bool check) {
  auto loaded = runtime.backend().load(adapter);
  if (!check) return loaded;
  const backends::Capacity& capacity = runtime.plan().capacity;
  std::unique_lock turn = runtime.take_backend();
  const verify::AdapterCheck record(runtime.backend(), capacity,
                                    static_cast<backends::BlockId>(capacity.blocks), adapter,
                                    *loaded, runtime.check_prompt().tokens);
  turn.unlock();
  ThreadPool alone(1);
  record.hold_to_reference(runtime.options().self_check, alone);
  return loaded;
}

}  // namespace

std::filesystem::path locate_adapter(const AdapterSource& adapter, const Options& options) {
  return checkpoint::locate(adapter.path, {.cache = options.download_dir, .adapter = true}).path;
}

BoundAdapter read_adapter(Runtime& runtime, const AdapterSource& given,
                          const checkpoint::AdapterFiles& files) {
  const ModelSource& source = runtime.source();
  const Options& options = runtime.options();
  auto [tensors, digest] = files.read();
  ThreadPool pool(files.config().use_dora ? runtime.pool().size() : 1);
  // With the tower left out on purpose, its part of the adapter can change no answer.
  checkpoint::HeldTensors tower;
  if (source.model.tower || !options.media.wants_tower()) tower = extract_tower(tensors);
  const std::optional<DType> rounding = runtime.backend().rounding().weights;
  graph::Adapter adapter;
  if (!tensors.empty() || tower.empty() || !source.model.tower) {
    adapter = graph::bind_adapter(source.model.graph, files.config(), tensors, pool, rounding);
  }
  if (!tower.empty() && source.model.tower) {
    adapter.deltas.merge(
        graph::bind_adapter(source.model.tower->graph, files.config(), tower, pool, rounding)
            .deltas);
  }
  if (adapter.rank() > options.lora.max_rank && !given.any_rank) {
    fail("its rank is {}, and --max-lora-rank is {}", adapter.rank(), options.lora.max_rank);
  }
  return {std::move(adapter), digest};
}

AdapterWeights load_adapter(Runtime& runtime, const graph::Adapter& adapter, bool check) {
  const Options& options = runtime.options();
  if (!options.lora.enabled) fail("adapters need --enable-lora");
  check = check && options.self_check != verify::Depth::kOff;
  AdapterWeights weights{load_language(runtime, adapter, check)};
  const auto is_changed = [&](const graph::Node& node) { return adapter.affects(node); };
  Vision* vision = runtime.vision();
  if (vision != nullptr && std::ranges::any_of(vision->tower().graph.nodes, is_changed)) {
    weights.tower = vision->backend().load(adapter);
    if (check) vision->check(options.self_check, &adapter, weights.tower.get());
  }
  return weights;
}

CheckedAdapter::CheckedAdapter(Runtime& runtime, const AdapterSource& adapter) {
  try {
    const checkpoint::AdapterFiles files(locate_adapter(adapter, runtime.options()));
    meaning = read_adapter(runtime, adapter, files).meaning;
    weights = load_adapter(runtime, meaning, /*check=*/true);
  } catch (const Error& error) {
    fail("the adapter '{}' is refused: {}", adapter.name, error.what());
  }
}

}  // namespace isoline::engine
