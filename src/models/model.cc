#include "models/model.h"

#include <fmt/format.h>

#include <map>

#include "base/error.h"
#include "base/log.h"

namespace isoline::models {

Family bert, deepseek_v3, distilbert, gemma3, gemma4, gemma4_unified, glm4_moe, glm4_moe_lite, gpt2,
    gpt_oss, granite, idefics3, kimi_k25, llama, minimax_m2, ministral3, mistral, mistral3,
    mistral4, mixtral, modernbert, phi3, qwen2, qwen3, qwen3_moe, qwen3_next, qwen3_5, qwen3_5_moe,
    qwen3_vl, qwen3_vl_moe, qwen4_exp, roberta, smollm3;

namespace {

Family* family_of(const JsonFields& config) {
  static const std::map<std::string, Family*> kFamilies{
      {"bert", bert},
      {"deepseek_v3", deepseek_v3},
      {"distilbert", distilbert},
      {"gemma3", gemma3},
      {"gemma3_text", gemma3},
      {"gemma4", gemma4},
      {"gemma4_text", gemma4},
      {"gemma4_unified", gemma4_unified},
      {"gemma4_unified_text", gemma4_unified},
      {"glm4_moe", glm4_moe},
      {"glm4_moe_lite", glm4_moe_lite},
      {"gpt2", gpt2},
      {"gpt_oss", gpt_oss},
      {"granite", granite},
      {"idefics3", idefics3},
      {"kimi_k2", deepseek_v3},
      {"kimi_k25", kimi_k25},
      {"llama", llama},
      {"minimax_m2", minimax_m2},
      {"ministral", mistral},
      {"ministral3", ministral3},
      {"mistral", mistral},
      {"mistral3", mistral3},
      {"mistral4", mistral4},
      {"mixtral", mixtral},
      {"modernbert", modernbert},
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
      {"qwen4_exp", qwen4_exp},
      {"qwen4_exp_text", qwen4_exp},
      {"roberta", roberta},
      {"smollm3", smollm3},
      {"smolvlm", idefics3},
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
    const bool is_own_task =
        is_text_encoder(config)
            ? is("ForMaskedLM") || is("ForPreTraining")
            : is("ForCausalLM") || is("ForConditionalGeneration") || is("GPT2LMHeadModel");
    const bool is_headless =
        is("Model") && !is("HeadModel") && !is("HeadsModel") && !is("RewardModel");
    if (!is_own_task && !is_headless && !is_classifier(architecture)) {
      config.reject(
          "architectures",
          fmt::format("names {}, which does not generate, embed or classify", architecture));
    }
  }
}

}  // namespace

bool is_text_encoder(const JsonFields& config) {
  const auto type = config.get<std::string>("model_type");
  return type == "bert" || type == "distilbert" || type == "modernbert" || type == "roberta" ||
         type == "xlm-roberta";
}

bool has_encoder(const JsonFields& config, WeightStore& weights,
                 const std::vector<std::string>& modules) {
  const bool is_stored =
      weights.is_dummy() || std::ranges::any_of(modules, [&](const std::string& module) {
        return weights.has_prefix("model." + module + ".");
      });
  if (config.has("vision_config") && is_stored) return true;
  if (config.has("vision_config"))
    log::warning("the config has a vision tower and the weights do not; serving text only");
  for (const std::string& module : modules) weights.set_aside(module, "only text is served");
  return false;
}

Model without_encoder(Model model, WeightStore& weights, std::vector<std::string> modules) {
  for (const std::string& module : modules)
    weights.set_aside(module, "this family's images are not supported");
  model.encoder_modules = std::move(modules);
  return model;
}

void Model::fit_to_length(size_t length) {
  if (why_no_longer != nullptr && length > max_positions)
    fail("a length of {} is asked for, but the limit is {}: {}", length, max_positions,
         why_no_longer);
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
