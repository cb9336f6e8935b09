#include "loading/model/model_source.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/file_names.h"
#include "graph/cache_groups.h"
#include "loading/model/checkpoints.h"
#include "loading/model/model_config.h"
#include "loading/model/quantization_choice.h"

namespace isoline::loading {
namespace {

checkpoint::QuantConfig supported_config(const JsonFields& config, const Files& files) {
  checkpoint::QuantConfig quant_config = checkpoint::read_quant_config(config, files);
  models::check_supported(config, quant_config);
  return quant_config;
}

checkpoint::Folder locate_model(const Options& options, checkpoint::Contents contents,
                                const ModelSource::Veto& veto) {
  checkpoint::Wanted wanted = wanted_of(options.model, options);
  wanted.contents = contents;
  wanted.mmproj = options.media.wants_encoder();
  // An unsupported model is refused before gigabytes of it are fetched.
  if (!options.dummy_weights) {
    wanted.weights_if = [&](const checkpoint::Folder& folder) {
      if (!exists(folder.path / checkpoint::kManifestFile)) {
        const auto stored = open_checkpoint(folder, {}, options, checkpoint::Contents::kHeaders);
        supported_config(read_config(stored->files(), options), stored->files());
      }
      if (veto) veto(folder);
    };
  }
  return checkpoint::locate(options.model, wanted);
}

void check_can_attend_both_ways(const ModelSource& source, const Options& options) {
  if (!source.pooling)
    source.config.reject("is_causal", "must be true, unless the runner is pooling");
  if (options.device_traits().has_static_shapes)
    fail("a text's attention in both directions is not implemented for PJRT; use --device cpu");
  if (is_8_bit(options.kv_cache_dtype.value_or(DType::kF32)))
    fail("this model keeps no KV cache, so leave out --kv-cache-dtype");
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
  options.disable_hybrid_kv_cache_manager = target.disable_hybrid_kv_cache_manager;
  ModelSource source(options);
  if (!source.model.ngrams.empty())
    fail("the draft model {} has an n-gram table, which is not supported", options.model);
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

ModelSource::ModelSource(const Options& options, checkpoint::Contents contents, const Veto& veto)
    : ModelSource(locate_model(options, contents, veto), options, contents) {}

ModelSource::ModelSource(const checkpoint::Folder& folder, const Options& options,
                         checkpoint::Contents contents)
    : compiled(options.dummy_weights || folder.gguf ? std::nullopt
                                                    : artifact::Manifest::read(folder.path)),
      checkpoint(open_checkpoint(folder, compiled, options, contents)),
      config(read_config(files(), options)),
      pooling(choose_pooling(config, files(), options, compiled && compiled->origin.pooling)) {
  using enum SpeculationOptions::Method;
  const checkpoint::QuantConfig quant_config = supported_config(config, files());
  checkpoint::WeightStore weights = checkpoint->weights(config, quant_config);
  model = models::build(config, weights,
                        {.head = !pooling, .mtp_head = !pooling && options.speculates_by(kMtp)});
  if (options.max_model_len) model.fit_to_length(*options.max_model_len);
  if (pooling && pooling->max_length && !options.max_model_len)
    model.max_positions = std::min(model.max_positions, *pooling->max_length);
  if (!graph::is_causal(model.graph)) check_can_attend_both_ways(*this, options);
  // An MTP head uses the model's block table as its own, so that must have one group.
  if (!options.disable_hybrid_kv_cache_manager && !options.device_traits().has_static_shapes &&
      !model.mtp_head) {
    graph::group_caches(model.graph, options.max_model_len.value_or(model.max_positions));
  }
  set_aside = weights.tensors_set_aside();
  taken = weights.taken();
  const std::optional<DType> own = compiled ? compiled->origin.dtype : checkpoint->dtype();
  const std::optional<DType> given = options.dtype ? options.dtype : own;
  dtype = given ? *given : stored_dtype(model, config);
  if (model.encoder) {
    const MediaOptions& media = options.media;
    processor =
        model.encoder->make_processor(files())
            ->with_kwargs(JsonFields::parse(media.processor_kwargs, "--mm-processor-kwargs"))
            ->with_io_kwargs(JsonFields::parse(media.io_kwargs, "--media-io-kwargs"));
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
  if (!is_8_bit(cache) && cache != dtype) {
    fail("--kv-cache-dtype {} needs --dtype {} too, and that is {}", name_of(cache), name_of(cache),
         name_of(dtype));
  }
}

std::vector<graph::Weight> all_matrices(const ModelSource& source) {
  std::vector<graph::Weight> matrices = graph::matrices_of(source.model.graph);
  if (const auto& encoder = source.model.encoder) {
    std::ranges::copy(graph::matrices_of(encoder->graph), std::back_inserter(matrices));
  }
  if (const auto& mtp_head = source.model.mtp_head) {
    std::ranges::copy_if(graph::matrices_of(*mtp_head), std::back_inserter(matrices),
                         [](const graph::Weight& each) { return each.name().starts_with("mtp."); });
  }
  return matrices;
}

}  // namespace isoline::loading
