#include "engine/model_source.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "artifact/compiled_model.h"
#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/topology.h"
#include "checkpoint/file_names.h"
#include "models/config.h"

namespace isoline::engine {
namespace {

using checkpoint::Code;
using checkpoint::Granularity;

DType declared_dtype(const JsonFields& outer) {
  const JsonFields config =
      outer.has("dtype") || outer.has("torch_dtype") ? outer : models::text_config(outer);
  const char* key = config.has("dtype") ? "dtype" : "torch_dtype";
  const auto name = config.get<std::string>(key, "bfloat16");
  for (const DType dtype : {DType::kBf16, DType::kF16, DType::kF32}) {
    if (name == name_of(dtype)) return dtype;
  }
  config.reject(key, fmt::format("is '{}', which is not supported", name));
}

// Goes by the tensors rather than the config, so that `auto` never rounds a weight.
DType stored_dtype(const models::Model& model, const JsonFields& config) {
  std::set<DType> types;
  for (const graph::Node* node : graph::all_nodes(model.graph)) {
    const graph::Weight* matrix = graph::matrix_of(*node);
    if (matrix != nullptr && !matrix->quantization()) types.insert(matrix->dtype());
  }
  if (types.empty()) types = {declared_dtype(config)};
  if (model.tower) types.insert(model.tower->positions->dtype());
  return types.size() == 1 ? *types.begin() : DType::kF32;
}

checkpoint::Dialect supported_dialect(const JsonFields& config,
                                      const std::filesystem::path& folder) {
  checkpoint::Dialect dialect = checkpoint::read_dialect(config, folder);
  models::check_supported(config, dialect);
  return dialect;
}

// An object that groups settings is merged, so that rope_theta outlives a change of the scaling.
// A key that a wrapper does not have is its language model's.
void override_config(Json& config, const Json& overrides) {
  for (const auto& [key, value] : overrides.items()) {
    const bool is_wrapper = config.contains("text_config") && config["text_config"].is_object();
    if (is_wrapper && key == "text_config" && value.is_object()) {
      override_config(config[key], value);
      continue;
    }
    if (is_wrapper && !config.contains(key)) override_config(config["text_config"], {{key, value}});
    const bool merges = key == "rope_parameters" || key.ends_with("_config");
    if (merges && value.is_object() && config[key].is_object()) {
      config[key].update(value);
    } else {
      config[key] = value;
    }
    // A nested rope_theta would win over the one given.
    for (const char* section : {"rope_parameters", "rope_scaling"}) {
      if (key == "rope_theta" && config.contains(section) && config[section].contains(key))
        config[section][key] = value;
    }
  }
}

JsonFields read_config(const std::filesystem::path& folder, const Options& options) {
  const std::filesystem::path path = folder / "config.json";
  Json config = JsonFields::read(path).json();
  const JsonFields overrides = JsonFields::parse(options.hf_overrides, "--hf-overrides");
  override_config(config, overrides.json());
  if (!options.media.wants_tower()) config.erase("vision_config");
  return {std::move(config),
          path.string() + (overrides.json().empty() ? "" : " with --hf-overrides")};
}

std::optional<models::Pooling> choose_pooling(const JsonFields& config,
                                              const std::filesystem::path& folder,
                                              const Options& options, bool compiled_to_pool) {
  if (options.pooling == false) return std::nullopt;
  std::optional<models::Pooling> pooling = models::read_pooling(config, folder);
  const JsonFields given = JsonFields::parse(options.pooler_config, "--pooler-config");
  if (!pooling && !options.pooling && !compiled_to_pool) {
    if (!given.json().empty()) fail("--pooler-config needs --runner pooling: this model generates");
    return std::nullopt;
  }
  if (!pooling) pooling.emplace();
  given.allow_only({"pooling_type", "seq_pooling_type", "normalize", "use_activation"});
  pooling->normalize = given.get("use_activation", given.get("normalize", pooling->normalize));
  for (const char* key : {"pooling_type", "seq_pooling_type"}) {
    const auto type = given.get<std::string>(key);
    if (type && type != "LAST" && type != "MEAN") given.reject(key, "must be LAST or MEAN");
    if (type)
      pooling->over = type == "LAST" ? models::Pooling::Over::kLast : models::Pooling::Over::kMean;
  }
  return pooling;
}

checkpoint::Folder locate_model(const Options& options, checkpoint::Contents contents,
                                const ModelSource::Veto& veto) {
  checkpoint::Wanted wanted = wanted_of(options.model, options);
  wanted.contents = contents;
  // An unsupported model is refused before gigabytes of it are fetched.
  if (!options.dummy_weights) {
    wanted.weights_if = [&](const std::filesystem::path& folder) {
      if (!exists(folder / checkpoint::kManifestFile))
        supported_dialect(read_config(folder, options), folder);
      if (veto) veto(folder);
    };
  }
  return checkpoint::locate(options.model, wanted);
}

// The kernel places mapped pages as it likes, so only a copy can be on each rank's own node.
bool maps_weights(const Options& options) {
  return options.map_weights ? *options.map_weights : count_nodes(cores_of_machine()) <= 1;
}

// Checks every file, so this comes before any is read.
std::optional<artifact::Manifest> open_compiled(const std::filesystem::path& folder,
                                                const Options& options,
                                                checkpoint::Contents contents,
                                                checkpoint::Catalog& catalog) {
  std::optional<artifact::Manifest> manifest = artifact::Manifest::read(folder);
  if (!manifest || options.dummy_weights) return std::nullopt;
  const artifact::Origin& origin = manifest->origin;
  if (origin.rounded && options.dtype.value_or(origin.dtype) != origin.dtype) {
    fail("{} was rounded to {} when it was compiled, so it cannot give the checkpoint's {}",
         options.model, name_of(origin.dtype), name_of(*options.dtype));
  }
  const std::string asked = quantization_asked(options);
  if (!origin.quantization.empty() && !asked.empty() && asked != origin.quantization) {
    fail("{} was compiled with the quantization {}, and {} is asked for", options.model,
         origin.quantization, asked);
  }
  ThreadPool pool(options.threads.value_or(usable_cores()));
  catalog =
      artifact::CompiledModel(folder, *manifest, contents, pool).catalog(maps_weights(options));
  return manifest;
}

// Stored codes are never quantized again, so on such a checkpoint the options can only agree.
std::optional<graph::Recipe> choose_recipe(const Options& options, const graph::Graph& graph,
                                           const checkpoint::Dialect& dialect) {
  const std::optional<std::string>& name = options.quantization;
  std::optional<graph::Recipe> recipe = name ? recipe_named(*name) : options.recipe;
  const bool names_dialect = name && std::ranges::count(dialect.names, *name) > 0;
  for (const graph::Weight& matrix : graph::matrices_of(graph)) {
    if (!matrix.quantization()) continue;
    if (names_dialect || (!name && !recipe)) return std::nullopt;
    if (recipe && recipe->rule.code == matrix.quantization()->code &&
        (!name || dialect.names.empty())) {
      log::info("the checkpoint is quantized already, and is served as it is");
      return std::nullopt;
    }
    fail("{} disagrees with the checkpoint, which is quantized already{}: {} is {}; leave it out",
         name ? "--quantization " + *name : "--quantized",
         dialect.names.empty() ? "" : " by " + dialect.names[0], matrix.name(), matrix.format());
  }
  if (name && !recipe && !names_dialect) {
    fail(
        "--quantization {} needs a checkpoint in that format, and this one is not quantized; fp8, "
        "int8 and int4 can be made as it loads",
        *name);
  }
  return recipe;
}

// Its guesses are checked, so it can have fewer bits than the model.
graph::Graph lightened(graph::Graph predictor, std::optional<graph::Recipe> recipe, DType dtype) {
  const auto is_quantized = [](const graph::Weight& each) {
    return each.quantization().has_value();
  };
  if (std::ranges::any_of(graph::matrices_of(predictor), is_quantized)) return predictor;
  if (!recipe && dtype != DType::kF32) recipe = recipe_named("int8");
  return recipe ? graph::quantize(std::move(predictor), *recipe) : predictor;
}

DraftSource open_draft_model(const Options& target, size_t vocabulary_size) {
  Options options{.model = target.speculation.model,
                  .revision = target.speculation.revision,
                  .download_dir = target.download_dir,
                  .dummy_weights = target.dummy_weights,
                  .quantization = target.speculation.quantization,
                  .pooling = false};
  options.media.language_model_only = true;
  ModelSource source(options);
  if (const size_t size = source.model.graph.vocabulary_size(); size != vocabulary_size) {
    fail("the draft model {} has a vocabulary of {} tokens, and the model has {}", options.model,
         size, vocabulary_size);
  }
  return {std::move(source.model.graph), source.dtype, source.model.max_positions};
}

}  // namespace

std::optional<graph::Recipe> recipe_named(std::string_view name) {
  if (name == "fp8") return graph::Recipe{{Code::kE4m3, Granularity::kChannel}};
  if (name == "int8") return graph::Recipe{{Code::kUint8, Granularity::kSmallGroup}, true};
  if (name == "int4") return graph::Recipe{{Code::kUint4, Granularity::kSmallGroup}, true};
  return std::nullopt;
}

std::string quantization_asked(const Options& options) {
  if (options.quantization || !options.recipe) return options.quantization.value_or("");
  const auto& [rule, vocabulary, keep] = *options.recipe;
  return fmt::format("{} per {}{}{}", rule.code == Code::kE4m3 ? "f8e4m3" : "int8",
                     rule.granularity == Granularity::kTensor ? "tensor" : "channel",
                     keep.empty() ? "" : " but for ", fmt::join(keep, ", "));
}

checkpoint::Wanted wanted_of(const std::string& model, const Options& options) {
  checkpoint::Wanted wanted{.cache = options.download_dir};
  if (model == options.model) wanted.revision = options.revision;
  return wanted;
}

ModelSource::ModelSource(const Options& options, checkpoint::Contents contents, const Veto& veto)
    : folder(locate_model(options, contents, veto)),
      compiled(open_compiled(folder.path, options, contents, taken)),
      config(read_config(folder.path, options)),
      pooling(choose_pooling(config, folder.path, options, compiled && compiled->origin.pooling)) {
  using checkpoint::WeightStore;
  const checkpoint::Dialect dialect = supported_dialect(config, folder.path);
  WeightStore weights;
  if (compiled) {
    weights = WeightStore::of(std::move(taken), folder.path / checkpoint::kLayoutsFile);
  } else {
    weights = options.dummy_weights ? WeightStore::dummy(declared_dtype(config), dialect)
                                    : WeightStore::open(folder, dialect, contents);
  }
  using enum SpeculationOptions::Method;
  const auto build = options.speculates_by(kMtp) ? models::build_with_predictor : models::build;
  model = pooling ? models::build_headless(config, weights) : build(config, weights);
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
  const auto recipe = is_done ? std::nullopt : choose_recipe(options, model.graph, dialect);
  if (recipe) model.graph = graph::quantize(std::move(model.graph), *recipe);
  quantized_at_load = recipe.has_value();
  if (model.predictor) {
    draft = {lightened(*model.predictor, recipe, dtype), dtype, model.max_positions};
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
  if (const auto& predictor = source.model.predictor) {
    std::ranges::copy_if(graph::matrices_of(*predictor), std::back_inserter(matrices),
                         [](const graph::Weight& each) { return each.name().starts_with("mtp."); });
  }
  return matrices;
}

}  // namespace isoline::engine
