#include "loading/executor/adapter_loading.h"

#include <algorithm>

#include "base/strings.h"
#include "graph/bind_adapter.h"
#include "verify/adapter_check.h"

namespace isoline::loading {
namespace {

checkpoint::HeldTensors extract_module(checkpoint::HeldTensors& tensors, std::string_view module) {
  checkpoint::HeldTensors extracted;
  for (auto next = tensors.begin(); next != tensors.end();) {
    const auto tensor = next++;
    if (has_dotted_part(tensor->first, module)) extracted.insert(tensors.extract(tensor));
  }
  return extracted;
}

std::shared_ptr<const backends::LoadedAdapter> load_language(Executor& executor,
                                                             const graph::Adapter& adapter,
                                                             bool check) {
  auto loaded = executor.backend().load(adapter);
  if (!check) return loaded;
  const backends::Capacity& capacity = executor.plan().capacity;
  std::unique_lock turn = executor.take_backend();
  const verify::AdapterCheck record(executor.backend(), capacity,
                                    static_cast<backends::BlockId>(capacity.blocks), adapter,
                                    *loaded, executor.check_prompt().tokens);
  turn.unlock();
  ThreadPool alone(1);
  record.hold_to_reference(executor.options().self_check, alone);
  return loaded;
}

}  // namespace

std::filesystem::path locate_adapter(const AdapterSource& adapter, const Options& options) {
  return checkpoint::locate(adapter.path, {.cache = options.download_dir, .adapter = true}).path;
}

BoundAdapter read_adapter(Executor& executor, const AdapterSource& given,
                          const checkpoint::AdapterFiles& files) {
  const ModelSource& source = executor.source();
  const Options& options = executor.options();
  auto [tensors, digest] = files.read();
  ThreadPool pool(files.config().use_dora ? executor.pool().size() : 1);
  // With the encoder left out on purpose, its part of the adapter can change no answer.
  checkpoint::HeldTensors encoder;
  for (const std::string& module : source.model.encoder_modules) {
    if (source.model.encoder || !options.media.wants_encoder())
      encoder.merge(extract_module(tensors, module));
  }
  // Likewise BERT's pooler, which only a classifier uses.
  if (source.model.learned_positions && source.model.classifier.empty())
    extract_module(tensors, "pooler");
  const std::optional<DType> rounding = executor.backend().rounding().weights;
  graph::Adapter adapter;
  if (!tensors.empty() || encoder.empty() || !source.model.encoder) {
    adapter = graph::bind_adapter(source.model.graph, files.config(), tensors, pool, rounding);
  }
  if (!encoder.empty() && source.model.encoder) {
    adapter.deltas.merge(
        graph::bind_adapter(source.model.encoder->graph, files.config(), encoder, pool, rounding)
            .deltas);
  }
  if (adapter.rank() > options.lora.max_rank && !given.any_rank) {
    fail("its rank is {}, and --max-lora-rank is {}", adapter.rank(), options.lora.max_rank);
  }
  return {std::move(adapter), digest};
}

AdapterWeights load_adapter(Executor& executor, const graph::Adapter& adapter, bool check) {
  const Options& options = executor.options();
  if (!options.lora.enabled) fail("adapters need --enable-lora");
  check = check && options.self_check != verify::Depth::kOff;
  AdapterWeights weights{load_language(executor, adapter, check)};
  const auto is_changed = [&](const graph::Node& node) { return adapter.affects(node); };
  EncoderRunner* encoder = executor.encoder();
  if (encoder != nullptr && std::ranges::any_of(encoder->definition().graph.nodes, is_changed)) {
    weights.encoder = encoder->backend().load(adapter);
    if (check) encoder->check(options.self_check, &adapter, weights.encoder.get());
  }
  return weights;
}

CheckedAdapter::CheckedAdapter(Executor& executor, const AdapterSource& adapter) {
  try {
    const checkpoint::AdapterFiles files(locate_adapter(adapter, executor.options()));
    meaning = read_adapter(executor, adapter, files).meaning;
    weights = load_adapter(executor, meaning, /*check=*/true);
  } catch (const Error& error) {
    fail("the adapter '{}' is refused: {}", adapter.name, error.what());
  }
}

}  // namespace isoline::loading
