#include "loading/model/model_config.h"

#include <set>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/adapter/adapter_files.h"
#include "models/blocks/config.h"

namespace isoline::loading {
namespace {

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

}  // namespace

JsonFields read_config(const Files& files, const Options& options) {
  if (!files.has("config.json") && files.has(checkpoint::kAdapterConfigFile)) {
    const auto base = files.read_json(checkpoint::kAdapterConfigFile)
                          .get<std::string>("base_model_name_or_path", "");
    fail(
        "{0} is a LoRA adapter, which is served beside its base model: isoline serve {1} "
        "--enable-lora --lora-modules NAME={0}",
        options.model, base.empty() ? "MODEL" : base);
  }
  Json config = files.read_json("config.json").json();
  const JsonFields overrides = JsonFields::parse(options.hf_overrides, "--hf-overrides");
  override_config(config, overrides.json());
  if (!options.media.wants_encoder()) config.erase("vision_config");
  return {std::move(config),
          files.path_of("config.json") + (overrides.json().empty() ? "" : " with --hf-overrides")};
}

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

DType stored_dtype(const models::Model& model, const JsonFields& config) {
  std::set<DType> types;
  for (const graph::Node* node : graph::all_nodes(model.graph)) {
    const graph::Weight* matrix = graph::matrix_of(*node);
    if (matrix != nullptr && !matrix->quantization()) types.insert(matrix->dtype());
  }
  if (types.empty()) types = {declared_dtype(config)};
  if (model.encoder) {
    for (const graph::Weight& weight : model.encoder->host_weights) types.insert(weight.dtype());
  }
  return types.size() == 1 ? *types.begin() : DType::kF32;
}

std::optional<models::Pooling> choose_pooling(const JsonFields& config, const Files& files,
                                              const Options& options, bool compiled_to_pool) {
  if (options.pooling == false &&
      (models::is_text_encoder(config) || models::is_classifier(config)))
    fail("this model cannot generate text: it is an encoder or a classifier");
  if (options.pooling == false) return std::nullopt;
  std::optional<models::Pooling> pooling = models::read_pooling(config, files);
  const JsonFields given = JsonFields::parse(options.pooler_config, "--pooler-config");
  if (!pooling && !options.pooling && !compiled_to_pool) {
    if (!given.json().empty()) fail("--pooler-config needs --runner pooling: this model generates");
    return std::nullopt;
  }
  if (!pooling) pooling.emplace();
  given.allow_only(
      {"pooling_type", "seq_pooling_type", "normalize", "use_activation", "step_tag_id"});
  if (given.has("step_tag_id")) pooling->step_token = given.get<int32_t>("step_tag_id");
  pooling->normalize = given.get("use_activation", given.get("normalize", pooling->normalize));
  for (const char* key : {"pooling_type", "seq_pooling_type"}) {
    using enum models::Pooling::Over;
    const auto type = given.get<std::string>(key);
    if (type == "ALL" || type == "STEP") {
      if (type == "STEP" && !pooling->step_token)
        given.reject(key, "is STEP, which needs a step_tag_id");
      if (type == "ALL") pooling->step_token.reset();
      pooling->is_by_token = true;
      continue;
    }
    if (type && type != "LAST" && type != "MEAN" && type != "CLS")
      given.reject(key, "must be ALL, CLS, LAST, MEAN or STEP");
    if (type) pooling->over = type == "LAST" ? kLast : (type == "MEAN" ? kMean : kFirst);
  }
  return pooling;
}

}  // namespace isoline::loading
