#include "models/model.h"

#include <fmt/format.h>

#include <map>

#include "base/error.h"

namespace isoline::models {

// Each is defined under families/, in the file of its name or of its nearest kin.
using Family = Model(const JsonFields& config, WeightStore& weights, const BuildOptions& options);
Family bert, distilbert, roberta, llama, mistral, phi3, qwen2, qwen3, qwen3_moe, qwen3_next,
    qwen3_5, qwen3_5_moe, qwen3_vl, qwen3_vl_moe;

namespace {

Family* family_of(const JsonFields& config) {
  static const std::map<std::string, Family*> kFamilies{
      {"bert", bert},
      {"distilbert", distilbert},
      {"llama", llama},
      {"ministral", mistral},
      {"mistral", mistral},
      {"phi3", phi3},
      {"qwen2", qwen2},
      {"qwen3", qwen3},
      {"qwen3_moe", qwen3_moe},
      {"qwen3_next", qwen3_next},
      {"qwen3_5", qwen3_5},
      {"qwen3_5_text", qwen3_5},
      {"qwen3_5_moe", qwen3_5_moe},
      {"qwen3_5_moe_text", qwen3_5_moe},
      {"qwen3_vl", qwen3_vl},
      {"qwen3_vl_moe", qwen3_vl_moe},
      {"roberta", roberta},
      {"xlm-roberta", roberta},
  };
  const auto name = config.require<std::string>("model_type");
  if (kFamilies.contains(name)) return kFamilies.at(name);
  std::vector<std::string_view> known;
  known.reserve(kFamilies.size());
  for (const auto& [key, family] : kFamilies) known.push_back(key);
  config.reject("model_type", fmt::format("is '{}'; the supported families are {}", name,
                                          fmt::join(known, ", ")));
}

void check_task(const JsonFields& config) {
  for (const std::string& architecture : config.list<std::string>("architectures")) {
    const auto is = [&](const char* task) { return architecture.ends_with(task); };
    const bool is_own_task = is_text_encoder(config)
                                 ? is("ForMaskedLM") || is("ForPreTraining")
                                 : is("ForCausalLM") || is("ForConditionalGeneration");
    if (!is_own_task && !is("ForSequenceClassification") && (!is("Model") || is("LMHeadModel"))) {
      config.reject("architectures",
                    fmt::format("names {}, which does not generate, embed or classify a whole text",
                                architecture));
    }
  }
}

}  // namespace

bool is_text_encoder(const JsonFields& config) {
  const auto type = config.get<std::string>("model_type");
  return type == "bert" || type == "distilbert" || type == "roberta" || type == "xlm-roberta";
}

void Model::fit_to_length(size_t length) {
  if (learned_positions && length > max_positions)
    fail("a length of {} is asked for, but the model has learned only {} positions", length,
         max_positions);
  if (!long_context || length <= max_positions) return;
  uses_long_context = true;
  max_positions = long_context->max_positions;
  std::shared_ptr<graph::Rotary> stretched;
  for (graph::Graph* each : {&graph, mtp_head ? &*mtp_head : nullptr}) {
    if (each == nullptr) continue;
    for (graph::Node& node : each->nodes) {
      auto* rope = std::get_if<graph::Rope>(&node.op);
      if (rope == nullptr) continue;
      if (!stretched) {
        stretched = std::make_shared<graph::Rotary>(*rope->rotary);
        stretched->frequencies = long_context->frequencies;
      }
      rope->rotary = stretched;
    }
  }
}

void check_supported(const JsonFields& config, const checkpoint::QuantConfig& quant_config) {
  // Dummy weights cost nothing until they are read.
  auto weights = WeightStore::dummy(DType::kBf16, quant_config);
  build(config, weights);
}

Model build(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  Family* family = family_of(config);
  check_task(config);
  Model model = family(config, weights, options);
  model.family = config.require<std::string>("model_type");
  weights.finish();
  if (options.mtp_head && !model.mtp_head) {
    fail("speculation by mtp needs a model with such a head, and {} has none", model.family);
  }
  return model;
}

}  // namespace isoline::models
