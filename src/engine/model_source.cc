#include "engine/model_source.h"

#include <fmt/core.h>

namespace isoline::engine {
namespace {

DType declared_dtype(const JsonFields& config) {
  const char* key = config.has("dtype") ? "dtype" : "torch_dtype";
  const auto name = config.get<std::string>(key, "bfloat16");
  for (const DType dtype : {DType::kBf16, DType::kF16, DType::kF32}) {
    if (name == name_of(dtype)) return dtype;
  }
  config.reject(key, fmt::format("is '{}', which is not supported", name));
}

// Goes by the tensors rather than the config, so that `auto` never rounds a weight.
DType stored_dtype(const graph::Graph& graph) {
  const std::vector<graph::Weight> matrices = graph::matrices_of(graph);
  for (const graph::Weight& matrix : matrices) {
    if (matrix.dtype() != matrices.front().dtype()) return DType::kF32;
  }
  return matrices.front().dtype();
}

checkpoint::Folder locate_model(const Options& options, checkpoint::Contents contents) {
  checkpoint::Wanted wanted = wanted_of(options.model, options);
  wanted.contents = contents;
  // An unsupported model is refused before gigabytes of it are fetched.
  if (!options.dummy_weights) wanted.weights_if = models::check_supported;
  return checkpoint::locate(options.model, wanted);
}

}  // namespace

checkpoint::Wanted wanted_of(const std::string& model, const Options& options) {
  checkpoint::Wanted wanted{.cache = options.download_dir};
  if (model == options.model) wanted.revision = options.revision;
  return wanted;
}

ModelSource::ModelSource(const Options& options, checkpoint::Contents contents)
    : folder(locate_model(options, contents)),
      config(JsonFields::read(folder.path / "config.json")) {
  models::check_supported(config);
  auto weights = options.dummy_weights ? checkpoint::WeightStore::dummy(declared_dtype(config))
                                       : checkpoint::WeightStore::open(folder, contents);
  model = models::build(config, weights);
  set_aside = weights.tensors_set_aside();
  dtype = options.dtype.value_or(stored_dtype(model.graph));
}

}  // namespace isoline::engine
