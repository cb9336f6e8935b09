#include "engine/loading/model_source.h"

#include <algorithm>

#include "artifact/compiled_model.h"
#include "base/error.h"
#include "base/machine.h"
#include "base/topology.h"
#include "checkpoint/file_names.h"
#include "engine/loading/model_config.h"
#include "engine/loading/quantization_choice.h"

namespace isoline::engine {
namespace {

checkpoint::QuantConfig supported_config(const JsonFields& config,
                                         const std::filesystem::path& folder) {
  checkpoint::QuantConfig quant_config = checkpoint::read_quant_config(config, folder);
  models::check_supported(config, quant_config);
  return quant_config;
}

checkpoint::Folder locate_model(const Options& options, checkpoint::Contents contents,
                                const ModelSource::Veto& veto) {
  checkpoint::Wanted wanted = wanted_of(options.model, options);
  wanted.contents = contents;
  // An unsupported model is refused before gigabytes of it are fetched.
  if (!options.dummy_weights) {
    wanted.weights_if = [&](const std::filesystem::path& folder) {
      if (!exists(folder / checkpoint::kManifestFile))
        supported_config(read_config(folder, options), folder);
      if (veto) veto(folder);
    };
  }
  return checkpoint::locate(options.model, wanted);
}

// The kernel places mapped pages as it likes, so only a copy can be on each rank's own node.
bool maps_weights(const Options& options) {
  return options.map_weights ? *options.map_weights : count_nodes(cores_of_machine()) <= 1;
}

void check_origin(const artifact::Origin& origin, const Options& options) {
  if (origin.rounded && options.dtype.value_or(origin.dtype) != origin.dtype) {
    fail("{} was rounded to {} when it was compiled, so it cannot give the checkpoint's {}",
         options.model, name_of(origin.dtype), name_of(*options.dtype));
  }
  const std::string asked = quantization_asked(options);
  if (!origin.quantization.empty() && !asked.empty() && asked != origin.quantization) {
    fail("{} was compiled with the quantization {}, and {} is asked for", options.model,
         origin.quantization, asked);
  }
}

DraftSource open_draft_model(const Options& target, size_t vocabulary_size) {
  Options options{.model = target.speculation.model,
                  .revision = target.speculation.revision,
                  .download_dir = target.download_dir,
                  .dummy_weights = target.dummy_weights,
                  .quantization = target.speculation.quantization,
                  .pooling = false};
  options.media.language_model_only = true;
  options.max_model_len = target.max_model_len;
  ModelSource source(options);
  if (const size_t size = source.model.graph.vocabulary_size(); size != vocabulary_size) {
    fail("the draft model {} has a vocabulary of {} tokens, and the model has {}", options.model,
         size, vocabulary_size);
  }
  return {std::move(source.model.graph), source.dtype, source.model.max_positions};
}

}  // namespace

checkpoint::Wanted wanted_of(const std::string& model, const Options& options) {
  checkpoint::Wanted wanted{.cache = options.download_dir};
  if (model == options.model) wanted.revision = options.revision;
  return wanted;
}

// Every file of a compiled model is checked here, before any is read.
struct ModelSource::Found {
  Found(const Options& options, checkpoint::Contents contents, const Veto& veto)
      : folder(locate_model(options, contents, veto)),
        manifest(artifact::Manifest::read(folder.path)) {
    if (options.dummy_weights) manifest.reset();
    if (!manifest) return;
    check_origin(manifest->origin, options);
    ThreadPool pool(options.threads.value_or(usable_cores()));
    catalog = artifact::CompiledModel(folder.path, *manifest, contents, pool)
                  .catalog(maps_weights(options));
  }

  checkpoint::Folder folder;
  std::optional<artifact::Manifest> manifest;
  checkpoint::Catalog catalog;
};

ModelSource::ModelSource(const Options& options, checkpoint::Contents contents, const Veto& veto)
    : ModelSource(Found(options, contents, veto), options, contents) {}

ModelSource::ModelSource(Found found, const Options& options, checkpoint::Contents contents)
    : folder(std::move(found.folder)),
      compiled(std::move(found.manifest)),
      config(read_config(folder.path, options)),
      pooling(choose_pooling(config, folder.path, options, compiled && compiled->origin.pooling)) {
  using checkpoint::WeightStore;
  const checkpoint::QuantConfig quant_config = supported_config(config, folder.path);
  WeightStore weights;
  if (compiled) {
    weights = WeightStore::of(std::move(found.catalog), folder.path / checkpoint::kLayoutsFile);
  } else {
    weights = options.dummy_weights ? WeightStore::dummy(declared_dtype(config), quant_config)
                                    : WeightStore::open(folder, quant_config, contents);
  }
  using enum SpeculationOptions::Method;
  const auto build = options.speculates_by(kMtp) ? models::build_with_mtp_head : models::build;
  model = pooling ? models::build_headless(config, weights) : build(config, weights);
  if (options.max_model_len) model.fit_to_length(*options.max_model_len);
  set_aside = weights.tensors_set_aside();
  taken = weights.taken();
  const std::optional<DType> given =
      compiled && !options.dtype ? compiled->origin.dtype : options.dtype;
  dtype = given ? *given : stored_dtype(model, config);
  if (const std::optional<models::Tower>& tower = model.tower) {
    processor =
        media::Processor(folder.path, {tower->patch_side, tower->merge, tower->patch_frames})
            .with_kwargs(JsonFields::parse(options.media.processor_kwargs, "--mm-processor-kwargs"))
            .with_io_kwargs(JsonFields::parse(options.media.io_kwargs, "--media-io-kwargs"));
  }

  const bool is_done = compiled && !compiled->origin.quantization.empty();
  const auto recipe = is_done ? std::nullopt : choose_recipe(options, model.graph, quant_config);
  if (recipe) model.graph = graph::quantize(std::move(model.graph), *recipe);
  quantized_at_load = recipe.has_value();
  if (model.mtp_head) {
    draft = {lightened(*model.mtp_head, recipe, dtype), dtype, model.max_positions};
  } else if (options.speculates_by(kDraftModel) && !pooling) {
    draft = open_draft_model(options, model.graph.vocabulary_size());
  }
  if (!options.stored_cache_scales) {
    for (graph::KvCache& cache : model.graph.caches) cache.scales = {};
  }
  const DType cache = options.kv_cache_dtype.value_or(dtype);
  if (!is_float8(cache) && cache != dtype) {
    fail("--kv-cache-dtype {} needs --dtype {} too, and that is {}", name_of(cache), name_of(cache),
         name_of(dtype));
  }
}

std::vector<graph::Weight> all_matrices(const ModelSource& source) {
  std::vector<graph::Weight> matrices = graph::matrices_of(source.model.graph);
  if (const auto& tower = source.model.tower) {
    std::ranges::copy(graph::matrices_of(tower->graph), std::back_inserter(matrices));
  }
  if (const auto& mtp_head = source.model.mtp_head) {
    std::ranges::copy_if(graph::matrices_of(*mtp_head), std::back_inserter(matrices),
                         [](const graph::Weight& each) { return each.name().starts_with("mtp."); });
  }
  return matrices;
}

}  // namespace isoline::engine
