#include "models/pooling.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/plain_weight.h"
#include "models/blocks/config.h"
#include "models/model.h"

namespace isoline::models {
namespace {

Pooling::Over read_mode(const JsonFields& config) {
  std::vector<std::string> modes = config.list<std::string>("pooling_mode");
  for (const std::string& key : config.keys()) {
    if (key.starts_with("pooling_mode_") && config.get(key, false)) modes.push_back(key);
  }
  if (!config.get("include_prompt", true)) config.reject("include_prompt", "must be true");
  if (modes.size() == 1 && modes[0].ends_with("lasttoken")) return Pooling::Over::kLast;
  if (modes.size() == 1 && (modes[0] == "mean" || modes[0] == "pooling_mode_mean_tokens")) {
    return Pooling::Over::kMean;
  }
  if (modes.size() == 1 && (modes[0] == "cls" || modes[0] == "pooling_mode_cls_token"))
    return Pooling::Over::kFirst;
  config.reject("pooling_mode", "must be the first token, the last token or the mean");
}

Dense read_dense(const Files& files, const std::filesystem::path& folder) {
  const JsonFields config = files.read_json(folder / "config.json");
  config.allow_only({"in_features", "out_features", "bias", "activation_function",
                     "module_input_name", "module_output_name"});
  const checkpoint::StoredTensors tensors =
      checkpoint::read_safetensors(files.path_of(folder / "model.safetensors"));
  const auto take = [&](const std::string& name, const checkpoint::Shape& shape) {
    if (!tensors.contains(name)) fail("{} has no tensor {}", files.path_of(folder), name);
    tensors.at(name).expect_floats();
    tensors.at(name).expect_shape({shape});
    return checkpoint::plain_weight(folder / name, tensors.at(name));
  };
  const size_t outputs = dimension(config, "out_features");
  Dense dense{take("linear.weight", {outputs, dimension(config, "in_features")})};
  if (config.get("bias", true)) dense.bias = take("linear.bias", {outputs});

  const auto activation = config.get<std::string>("activation_function", ".Tanh");
  if (activation.ends_with(".Tanh")) {
    dense.activation = Dense::Activation::kTanh;
  } else if (activation.ends_with(".ReLU")) {
    dense.activation = Dense::Activation::kRelu;
  } else if (!activation.ends_with(".Identity")) {
    config.reject("activation_function", "must be Identity, Tanh or ReLU");
  }
  return dense;
}

void read_modules(const Files& files, Pooling& pooling) {
  const std::string name = "modules.json";
  Json list = parse_json(files.read_text(name), files.path_of(name));
  const JsonFields file(Json{{"modules", std::move(list)}}, files.path_of(name));
  bool normalizes = false;
  for (const JsonFields& module : file.list<JsonFields>("modules")) {
    const auto type = module.require<std::string>("type");
    const std::filesystem::path folder = module.get<std::string>("path", "");
    if (type.ends_with(".Pooling")) {
      pooling.over = read_mode(files.read_json(folder / "config.json"));
    } else if (type.ends_with(".Dense") && !normalizes) {
      pooling.dense.push_back(read_dense(files, folder));
    } else if (type.ends_with(".Normalize")) {
      normalizes = true;
    } else if (!type.ends_with(".Transformer")) {
      module.reject("type", "is '" + type + "', which is not supported");
    }
  }
  pooling.normalize = normalizes || !pooling.labels.empty();
}

Pooling::Scoring read_scoring(const JsonFields& config, const JsonFields& settings, size_t labels) {
  using enum Pooling::Scoring;
  const JsonFields nested = config.get("sentence_transformers", settings);
  for (const auto& [owner, key] : {std::pair(&settings, "activation_fn"),
                                   {&nested, "activation_fn"},
                                   {&config, "sbert_ce_default_activation_function"}}) {
    const auto name = owner->get<std::string>(key);
    if (!name) continue;
    if (name->ends_with(".Identity")) return kIdentity;
    if (name->ends_with(".Sigmoid")) return kSigmoid;
    owner->reject(key, "must be Identity or Sigmoid");
  }
  const auto problem = config.get<std::string>("problem_type");
  if (problem == "regression") return kIdentity;
  return labels == 1 || problem == "multi_label_classification" ? kSigmoid : kSoftmax;
}

constexpr const char* kRewardModel = "Qwen2ForRewardModel";
constexpr const char* kProcessRewardModel = "Qwen2ForProcessRewardModel";
constexpr int32_t kQwenStepToken = 151'651;  // <extra_0>, which ends each step of a solution.

bool names_architecture(const JsonFields& config, std::string_view ending) {
  return std::ranges::any_of(config.list<std::string>("architectures"),
                             [&](const std::string& name) { return name.ends_with(ending); });
}

}  // namespace

bool is_classifier(std::string_view architecture) {
  return architecture.ends_with("ForSequenceClassification") ||
         architecture.ends_with("ForTokenClassification") || architecture == kRewardModel ||
         architecture == kProcessRewardModel;
}

bool is_classifier(const JsonFields& config) {
  return names_architecture(config, "ForSequenceClassification") || classifies_tokens(config);
}

bool classifies_tokens(const JsonFields& config) {
  return names_architecture(config, "ForTokenClassification") || is_reward_model(config);
}

bool is_reward_model(const JsonFields& config) {
  return names_architecture(config, kRewardModel) ||
         names_architecture(config, kProcessRewardModel);
}

std::vector<std::string> read_labels(const JsonFields& config) {
  if (names_architecture(config, kRewardModel)) return {"reward"};
  std::vector<std::string> labels = config.list<std::string>("classifier_from_token");
  const bool is_two_way = config.get("is_original_qwen3_reranker", false) ||
                          config.get<std::string>("method") == "from_2_way_softmax";
  if (is_two_way && !labels.empty() && labels.size() != 2)
    config.reject("classifier_from_token", "must be two tokens");
  if (!labels.empty()) return is_two_way ? std::vector{labels[1]} : labels;

  const auto names = config.get<JsonFields>("id2label");
  const size_t count = names ? names->json().size() : at_most(config, "num_labels", 2, 1U << 16U);
  for (size_t i = 0; i < std::max<size_t>(count, 1); ++i) {
    labels.push_back(names ? names->require<std::string>(std::to_string(i))
                           : fmt::format("LABEL_{}", i));
  }
  return labels;
}

std::optional<Pooling> read_pooling(const JsonFields& config, const Files& files) {
  const bool is_headless =
      names_architecture(config, "Model") && !names_architecture(config, "LMHeadModel");
  const bool has_modules = files.has("modules.json");
  if (!has_modules && !is_text_encoder(config) && !is_classifier(config) && !is_headless)
    return std::nullopt;
  Pooling pooling{.over = is_text_encoder(config) ? Pooling::Over::kFirst : Pooling::Over::kLast};
  const JsonFields settings = files.read_json_if_present("config_sentence_transformers.json");
  if (is_classifier(config)) {
    pooling.labels = read_labels(config);
    pooling.scoring = read_scoring(config, settings, pooling.labels.size());
    pooling.label_tokens = config.list<std::string>("classifier_from_token");
    if (!is_text_encoder(config) && pooling.label_tokens.empty())
      pooling.padding = config.get<int32_t>("pad_token_id");
    pooling.is_by_token = classifies_tokens(config);
    if (names_architecture(config, kRewardModel)) pooling.scoring = Pooling::Scoring::kIdentity;
    if (names_architecture(config, kProcessRewardModel)) pooling.step_token = kQwenStepToken;
    const auto over = config.get<std::string>("classifier_pooling", "cls");  // ModernBERT's.
    if (over != "cls" && over != "mean") config.reject("classifier_pooling", "must be cls or mean");
    if (over == "mean") pooling.over = Pooling::Over::kMean;
  }
  if (has_modules) read_modules(files, pooling);

  const JsonFields transformer = files.read_json_if_present("sentence_bert_config.json");
  if (transformer.has("max_seq_length"))
    pooling.max_length = dimension(transformer, "max_seq_length");
  const double length =
      files.read_json_if_present("tokenizer_config.json").get("model_max_length", 0.0);
  if (has_modules && !pooling.max_length && length >= 1 && length <= kMaxDimension)
    pooling.max_length = static_cast<size_t>(length);
  pooling.lowercases = transformer.get("do_lower_case", false);
  if (const auto prompts = settings.get<JsonFields>("prompts")) {
    for (const std::string& name : prompts->keys())
      pooling.prompts[name] = prompts->get<std::string>(name, "");
  }
  pooling.default_prompt = settings.get<std::string>("default_prompt_name");
  if (pooling.default_prompt && !pooling.prompts.contains(*pooling.default_prompt))
    settings.reject("default_prompt_name", "is not among the prompts");
  return pooling;
}

}  // namespace isoline::models
