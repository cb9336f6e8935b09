// Qwen3-Next and Qwen3.5, in which most layers have Gated DeltaNet in place of attention.

#include "base/error.h"
#include "models/blocks/attention.h"
#include "models/blocks/delta_net.h"
#include "models/blocks/language_model.h"
#include "models/blocks/moe.h"
#include "models/qwen_vision/encoder.h"

namespace isoline::models {
namespace {

class Hybrid {
 public:
  Hybrid(const JsonFields& config, WeightStore& weights, const BuildOptions& options,
         bool has_experts, std::vector<size_t> rotary_sections)
      : net(config, weights, options, {.norm_offset = 1, .has_experts = has_experts}),
        delta_net(net.config, net.layers),
        attention_(net.config, {.head_size = 256,
                                .qkv_bias = net.config.get("attention_bias", false),
                                .output_bias = net.config.get("attention_bias", false),
                                .qk_norm = true,
                                .rotary{.share = 0.25, .sections = std::move(rotary_sections)}}),
        wants_mtp_head_(options.mtp_head) {
    net.plain = Network::Plain::kPossibly;
    if (!net.config.get("attn_output_gate", true)) {
      net.config.reject("attn_output_gate", "must be true");
    }
    if (has_experts) {
      moe.emplace(net.config, net.layers).shared_width =
          dimension(net.config, "shared_expert_intermediate_size");
    }
  }

  Model build(std::shared_ptr<const Encoder> encoder) {
    const LanguageModel blank = net;
    ValueId x = net.embed(std::move(encoder));
    for (size_t i = 0; i < net.layers; ++i) {
      x = layer(net, net.start_layer(i), x, delta_net.in_layer[i], moe && moe->in_layer[i]);
    }
    Model model = net.finish(x, attention_.positions);
    if (wants_mtp_head_) {
      model.mtp_head = mtp_head(blank, model.graph);
    } else {
      net.weights.set_aside("mtp", "it is for speculation");
    }
    return model;
  }

  LanguageModel net;
  DeltaNet delta_net;
  std::optional<MoE> moe;

 private:
  ValueId layer(LanguageModel& in, const std::string& name, ValueId x, bool is_recurrent,
                bool has_experts) const {
    ValueId y = in.norm(name + "input_layernorm", x);
    y = is_recurrent ? delta_net(in, name + "linear_attn", y)
                     : attention_.gated(in, name + "self_attn", y);
    x = in.residual(name + "self_attn", x, y);
    y = in.norm(name + "post_attention_layernorm", x);
    y = has_experts ? (*moe)(in, name + "mlp", y) : in.mlp(name + "mlp", y);
    return in.residual(name + "mlp", x, y);
  }

  // One more layer, which shares the embedding and the head of the `main` graph.
  graph::Graph mtp_head(LanguageModel in, const graph::Graph& main) const {
    if (!in.weights.is_dummy() && !in.weights.has_prefix("mtp.")) {
      fail(
          "speculation by mtp needs the mtp tensors, which this model lacks: transformers drops "
          "them when it saves, and so does compiling without this flag");
    }
    ValueId token = in.graph.embedding("mtp.embed_tokens", {*matrix_of(main.nodes.front())});
    token = in.norm("mtp.pre_fc_norm_embedding", token);
    const ValueId state =
        in.norm("mtp.pre_fc_norm_hidden", in.graph.input("mtp.hidden", {0, in.hidden_size}));
    in.graph.set_layer(0);
    ValueId x = in.linear("mtp.fc", in.graph.concat("mtp.both", {token, state}), in.hidden_size);
    x = layer(in, "mtp.layers.0.", x, /*is_recurrent=*/false, moe.has_value());
    in.graph.set_layer(std::nullopt);
    x = in.norm("mtp.norm", in.graph.select_outputs("mtp.outputs", x));
    const graph::Node& head = main.nodes.back();
    graph::Graph graph = in.graph.finish(in.graph.linear(head.name, x, {*matrix_of(head)}));
    graph.hidden = x;
    return graph;
  }

  Attention attention_;
  bool wants_mtp_head_;
};

Model with_vision(const JsonFields& config, WeightStore& weights, const BuildOptions& options,
                  bool has_experts) {
  Hybrid hybrid(config, weights, options, has_experts, {11, 11, 10});
  Model model = hybrid.build(qwen_vision::build(config, weights, hybrid.net.hidden_size,
                                                {.deep_stack = false, .start_token = 248'053}));
  model.encoder_modules = {qwen_vision::kModule};
  return model;
}

}  // namespace

Model qwen3_next(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  Hybrid hybrid(config, weights, options, /*has_experts=*/true, {});
  // GGUF stores the projections apart, as Qwen3.5 does.
  const auto first = std::ranges::find(hybrid.delta_net.in_layer, true);
  hybrid.delta_net.interleaved = !weights.has_matrix(fmt::format(
      "model.layers.{}.linear_attn.in_proj_qkv", first - hybrid.delta_net.in_layer.begin()));
  hybrid.moe->renormalize = config.get("norm_topk_prob", true);
  hybrid.moe->read_dense_layers(config);
  return hybrid.build(nullptr);
}

Model qwen3_5(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  return with_vision(config, weights, options, /*has_experts=*/false);
}

Model qwen3_5_moe(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  return with_vision(config, weights, options, /*has_experts=*/true);
}

}  // namespace isoline::models
