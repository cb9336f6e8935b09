#include <fmt/core.h>

#include "base/json.h"
#include "models/blocks/attention.h"
#include "models/blocks/config.h"
#include "models/model.h"

namespace isoline::models {
namespace {

std::vector<Dense> modernbert_classifier(const JsonFields& config, const Network& net,
                                         size_t hidden) {
  require_text(config, "classifier_activation", "gelu");
  const auto vector = [&](const char* name, size_t size, bool is_stored) {
    return is_stored ? std::optional(net.weights.take_vector(name, size)) : std::nullopt;
  };
  Dense head{net.matrix("head.dense", hidden, hidden)};
  head.bias = vector("head.dense.bias", hidden, config.get("classifier_bias", false));
  head.activation = Dense::Activation::kGelu;
  head.norm = {net.weights.take_vector("head.norm.weight", hidden), net.epsilon};
  head.norm->bias = vector("head.norm.bias", hidden, net.norm_bias);
  const size_t labels = read_labels(config).size();
  Dense output{net.matrix("classifier", labels, hidden)};
  output.bias = vector("classifier.bias", labels, true);
  return {head, output};
}

}  // namespace

Model modernbert(const JsonFields& stored, WeightStore& weights, const BuildOptions& /*options*/) {
  const JsonFields config = stored.with("is_causal", false).with_defaults(R"({
      "vocab_size": 50368, "hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 22,
      "num_attention_heads": 12, "max_position_embeddings": 8192})");
  Network net{.weights = weights,
              .epsilon = static_cast<float>(positive(config, "norm_eps", 1e-5)),
              .plain = Network::Plain::kIfListed,
              .activation = read_activation(config, "hidden_activation", "gelu"),
              .norm_kind = graph::Norm::Kind::kLayer,
              .norm_bias = config.get("norm_bias", false)};
  const std::string prefix = weights.has_matrix("embeddings.tok_embeddings") ? "" : "model.";
  const size_t hidden = dimension(config, "hidden_size");
  const size_t layers = at_most(config, "num_hidden_layers", std::nullopt, kMaxLayers);
  const bool attention_bias = config.get("attention_bias", false);
  const bool mlp_bias = config.get("mlp_bias", false);

  const char* global_key = "global_rope_theta";
  const Attention global(for_layer_type(config, false, global_key, 160'000), {});
  const Attention local(config.is_null("local_rope_theta")
                            ? for_layer_type(config, true, global_key, 160'000)
                            : for_layer_type(config, true, "local_rope_theta", 10'000),
                        {.slides_both_ways = true});
  if (global.heads * global.head_size != hidden)
    config.reject("num_attention_heads", "must divide hidden_size");
  const size_t window = dimension(config, "local_attention", 128) / 2 + 1;
  const size_t period = dimension(config, "global_attn_every_n_layers", 3);
  const auto slides = layer_types(config, layers, "sliding_attention");

  const std::string table = prefix + "embeddings.tok_embeddings";
  ValueId x =
      net.graph.embedding(table, {weights.take_matrix({table, checkpoint::Module::Role::kEmbedding,
                                                       dimension(config, "vocab_size"), hidden})});
  x = net.norm(prefix + "embeddings.norm", x);
  for (size_t i = 0; i < layers; ++i) {
    net.graph.set_layer(i);
    const std::string layer = fmt::format("{}layers.{}.", prefix, i);
    ValueId y = i == 0 ? x : net.norm(layer + "attn_norm", x);
    y = net.linear(layer + "attn.Wqkv", y, 3 * hidden, attention_bias);
    const Attention::Qkv qkv{net.part(layer + "attn.q", y, 0, 3),
                             net.part(layer + "attn.k", y, 1, 3),
                             net.part(layer + "attn.v", y, 2, 3)};
    const bool is_local = slides ? (*slides)[i] : i % period != 0;
    y = is_local ? local.attend(net, layer + "attn", qkv, window)
                 : global.attend(net, layer + "attn", qkv);
    x = net.residual(layer + "attn", x, net.linear(layer + "attn.Wo", y, hidden, attention_bias));

    y = net.linear(layer + "mlp.Wi", net.norm(layer + "mlp_norm", x),
                   2 * dimension(config, "intermediate_size"), mlp_bias);
    const ValueId gate = net.part(layer + "mlp.gate", y, 0, 2);
    y = net.graph.glu(layer + "mlp.gated", gate, net.part(layer + "mlp.up", y, 1, 2),
                      {net.activation});
    x = net.residual(layer + "mlp", x, net.linear(layer + "mlp.Wo", y, hidden, mlp_bias));
  }
  net.graph.set_layer(std::nullopt);

  Model model;
  model.graph = net.graph.finish(
      net.norm(prefix + "final_norm", net.graph.select_outputs(prefix + "outputs", x)));
  model.max_positions = global.positions.max_positions;
  if (is_classifier(config)) model.classifier = modernbert_classifier(config, net, hidden);
  for (const char* head : {"head", "decoder"}) weights.set_aside(head, "pooling has no use for it");
  return model;
}

}  // namespace isoline::models
