// Gemma 4: dense, with experts beside the MLP, or with per-layer embeddings and shared KV.

#include <map>

#include "base/json.h"
#include "base/strings.h"
#include "models/blocks/attention.h"
#include "models/blocks/language_model.h"
#include "models/blocks/moe.h"
#include "models/vision/encoders.h"

namespace isoline::models {
namespace {

constexpr const char* kGemma4Defaults = R"({
    "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": true,
    "rope_parameters": {
      "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
      "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}})";

// The sizes of a layer's heads, where they are not the config's own.
Json head_sizes(const JsonFields& config, size_t layer, bool slides) {
  Json sizes = Json::object();
  if (const auto by_layer = config.get<JsonFields>("per_layer_config")) {
    for (const std::string& key : by_layer->keys()) {
      const std::optional<size_t> index = parse_number<size_t>(key);
      if (!index) by_layer->reject(key, "is not the number of a layer");
      const auto own = by_layer->require<JsonFields>(key);
      own.allow_only({"head_dim", "num_key_value_heads"});
      if (index == layer) sizes = own.json();
    }
  } else if (!slides) {
    sizes["head_dim"] = dimension(config, "global_head_dim", 512);
    if (config.get("attention_k_eq_v", false) && config.has("num_global_key_value_heads"))
      sizes["num_key_value_heads"] = dimension(config, "num_global_key_value_heads");
  }
  return sizes;
}

class Gemma4 {
 public:
  Gemma4(const JsonFields& whole, WeightStore& weights, const BuildOptions& options,
         const char* defaults)
      : net_(whole, weights, options,
             {.has_experts = text_config(whole).get("enable_moe_block", false),
              .defaults = kGemma4Defaults}),
        config_(net_.config.with_defaults(defaults)),
        slides_(sliding_layers(config_, net_.layers, 6)),
        first_shared_(net_.layers -
                      std::min(net_.layers, config_.get<size_t>("num_kv_shared_layers", 0))),
        bias_(config_.get("attention_bias", false)) {
    slides_.back() = false;  // As transformers insists.
    net_.plain = Network::Plain::kPossibly;
    net_.activation = read_activation(config_, "hidden_activation", "gelu_pytorch_tanh");
    if (config_.has("final_logit_softcapping"))
      net_.logit_cap = positive(config_, "final_logit_softcapping");
    require_text(config_, "use_bidirectional_attention", "vision");
    if (config_.get("enable_moe_block", false)) {
      moe_.emplace(config_, net_.layers, MoE::Keys{.top_k = "top_k_experts"}).glu = {
          net_.activation};
    }
  }

  Model build(const JsonFields& whole, const std::vector<std::string>& modules,
              vision::EncoderBuilder* build_encoder) {
    const bool sees = has_encoder(whole, net_.weights, modules);
    sees_whole_images_ = sees && config_.has("use_bidirectional_attention");
    ValueId x = net_.embed(sees ? build_encoder(whole, net_.weights, net_.hidden_size) : nullptr,
                           std::sqrt(static_cast<double>(net_.hidden_size)));
    const std::optional<ValueId> inputs = per_layer_inputs(x);
    for (size_t i = 0; i < net_.layers; ++i) {
      const std::string layer = net_.start_layer(i);
      ValueId y = attend(layer + "self_attn", i, net_.norm(layer + "input_layernorm", x));
      x = net_.residual(layer + "self_attn", x, net_.norm(layer + "post_attention_layernorm", y));
      y = feed_forward(layer, i, x);
      x = net_.residual(layer + "mlp", x, net_.norm(layer + "post_feedforward_layernorm", y));
      if (inputs) x = add_input(layer, x, net_.part(layer + "input", *inputs, i, net_.layers));
      x = net_.graph.mul(layer + "scaled", net_.constant(layer + "layer_scalar", 1), x);
    }
    for (const char* module : {"audio_tower", "embed_audio"})
      net_.weights.set_aside(module, "audio is not supported");
    Model model = net_.finish(x, attention_of(net_.layers - 1).positions);
    model.encoder_modules = modules;
    return model;
  }

 private:
  const Attention& attention_of(size_t layer) {
    const bool slides = slides_[layer];
    const Json sizes = head_sizes(config_, layer, slides);
    JsonFields own = for_layer_type(config_, slides, "rope_theta", slides ? 1e4 : 1e6)
                         .with("per_layer_config", nullptr)
                         .with("use_bidirectional_attention", nullptr);
    for (const auto& [key, size] : sizes.items()) own = own.with(key, size);
    const Attention::Style style{
        .sees_whole_images = slides && sees_whole_images_, .scale = 1, .rotary{.stretches = false}};
    return attentions_.try_emplace({slides, to_text(sizes)}, own, style).first->second;
  }

  // A shared layer has the keys and values of the last earlier layer of its type.
  ValueId attend(const std::string& name, size_t layer, ValueId x) {
    const Attention& attention = attention_of(layer);
    const bool slides = slides_[layer];
    const size_t size = attention.head_size;
    ValueId q = net_.linear(name + ".q_proj", x, attention.heads * size, bias_);
    if (layer < first_shared_) {
      ValueId k = net_.linear(name + ".k_proj", x, attention.kv_heads * size, bias_);
      const bool has_values = slides || !config_.get("attention_k_eq_v", false);
      ValueId v =
          has_values ? net_.linear(name + ".v_proj", x, attention.kv_heads * size, bias_) : k;
      v = net_.normalize(name + ".v_unit", v, size);
      k = attention.rotate(net_, name + ".k_rope", net_.norm(name + ".k_norm", k, size));
      latest_[slides] = {k, v};
    } else if (!latest_.contains(slides)) {
      config_.reject("num_kv_shared_layers", "leaves a type of layer with no keys to share");
    } else {
      for (const char* part : {".k_proj", ".v_proj", ".k_norm"})
        net_.weights.set_aside(name + part, "the layer shares another's keys and values");
    }
    q = attention.rotate(net_, name + ".q_rope", net_.norm(name + ".q_norm", q, size));
    const auto [k, v] = latest_.at(slides);
    const Attention::Window window = dimension(config_, "sliding_window");
    const ValueId y = attention.mix(net_, name, {q, k, v}, slides ? window : std::nullopt);
    return net_.linear(name + ".o_proj", y, net_.hidden_size, bias_);
  }

  ValueId feed_forward(const std::string& name, size_t layer, ValueId x) {
    const bool is_double = config_.get("use_double_wide_mlp", false) && layer >= first_shared_;
    ValueId y = net_.gated_mlp(name + "mlp", net_.norm(name + "pre_feedforward_layernorm", x),
                               dimension(config_, "intermediate_size") * (is_double ? 2 : 1));
    if (!moe_) return y;
    y = net_.norm(name + "post_feedforward_layernorm_1", y);
    const ValueId routes = route(name + "router", x);
    ValueId z = net_.norm(name + "pre_feedforward_layernorm_2", x);
    z = net_.norm(name + "post_feedforward_layernorm_2",
                  moe_->run_experts(net_, name + "experts", z, routes));
    return net_.graph.add(name + "sum", y, z);
  }

  ValueId route(const std::string& name, ValueId x) {
    const Weight gains = net_.weights.take_vector(name + ".scale", net_.hidden_size);
    x = net_.graph.norm(name + ".scaled", x, {gains, net_.epsilon});
    x = net_.scale(name + ".logits", net_.router_linear(name + ".proj", x, moe_->experts),
                   1 / std::sqrt(static_cast<double>(net_.hidden_size)));
    graph::TopKRouter router{moe_->top_k, /*renormalize=*/true};
    router.expert_scales = net_.weights.take_vector(name + ".per_expert_scale", moe_->experts);
    return net_.graph.route(name + ".route", x, std::move(router));
  }

  // A few numbers for each layer, from a second table and from the embedding.
  std::optional<ValueId> per_layer_inputs(ValueId embedded) {
    const char* key = "hidden_size_per_layer_input";
    if (config_.get<size_t>(key, 0) == 0) return std::nullopt;
    const size_t size = at_most(config_, key, std::nullopt, kMaxDimension / net_.layers);
    const size_t tokens = dimension(config_, "vocab_size");
    if (dimension(config_, "vocab_size_per_layer_input", 262'144) != tokens)
      config_.reject("vocab_size_per_layer_input", "must equal vocab_size");
    const auto root = [](size_t count) { return std::sqrt(static_cast<double>(count)); };
    const std::string name = net_.prefix() + "per_layer_";

    const std::string table = net_.prefix() + "embed_tokens_per_layer";
    ValueId own = net_.graph.embedding(
        table, {net_.weights.take_matrix(
                   {table, checkpoint::Module::Role::kEmbedding, tokens, net_.layers * size})});
    own = net_.scale(name + "embed_scale", own, root(size));
    ValueId y = net_.linear(name + "model_projection", embedded, net_.layers * size);
    y = net_.norm(name + "projection_norm",
                  net_.scale(name + "projection_scale", y, 1 / root(net_.hidden_size)), size);
    y = net_.scale(name + "input_scale", net_.graph.add(name + "sum", y, own), 1 / root(2));
    return net_.graph.concat(name + "inputs", {y});  // So that every rank has all of it.
  }

  ValueId add_input(const std::string& layer, ValueId x, ValueId input) {
    ValueId y = net_.linear(layer + "per_layer_input_gate", x, net_.graph.width(input));
    y = net_.graph.glu(layer + "gated_input", y, input, {net_.activation});
    y = net_.linear(layer + "per_layer_projection", y, net_.hidden_size);
    return net_.residual(layer + "input", x, net_.norm(layer + "post_per_layer_input_norm", y));
  }

  LanguageModel net_;
  JsonFields config_;
  std::vector<bool> slides_;
  size_t first_shared_;
  bool bias_;
  bool sees_whole_images_ = false;
  std::optional<MoE> moe_;
  std::map<std::pair<bool, std::string>, Attention> attentions_;
  std::map<bool, std::pair<ValueId, ValueId>> latest_;  // Keys and values, by whether they slide.
};

}  // namespace

Model gemma4(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  return Gemma4(config, weights, options, R"({
      "max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256})")
      .build(config, {"vision_tower", "embed_vision"}, vision::gemma4_encoder);
}

// It has no vision tower: its patches go straight to the language model.
Model gemma4_unified(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  return Gemma4(config, weights, options, R"({
      "max_position_embeddings": 262144, "sliding_window": 1024, "use_bidirectional_attention": "vision"})")
      .build(config, {"vision_embedder", "embed_vision"}, vision::gemma4_patch_embedder);
}

}  // namespace isoline::models
