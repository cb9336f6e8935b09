#include "base/json.h"
#include "models/blocks/language_model.h"

namespace isoline::models {
namespace {

JsonFields with_usual_keys(const JsonFields& config) {
  return config.with("hidden_size", dimension(config, "n_embd", 768))
      .with("num_hidden_layers", at_most(config, "n_layer", 12, kMaxLayers))
      .with("rms_norm_eps", positive(config, "layer_norm_epsilon", 1e-5));
}

// GPT-2's linear layers store their inputs as rows.
ValueId conv1d(Network& net, const std::string& name, ValueId x, size_t outputs) {
  graph::Linear op{net.weights.take_transposed(name + ".weight", outputs, net.graph.width(x))};
  op.bias = net.weights.take_vector(name + ".bias", outputs);
  return net.graph.linear(name, x, std::move(op));
}

}  // namespace

Model gpt2(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  const char* prefix = weights.has_matrix("wte") ? "" : "transformer.";
  LanguageModel net(with_usual_keys(config), weights, options,
                    {.defaults = R"({"vocab_size": 50257, "tie_word_embeddings": true})",
                     .names{prefix, "wte", "h", "ln_f"}});
  net.norm_kind = graph::Norm::Kind::kLayer;
  net.norm_bias = true;
  require_false(config, "add_cross_attention");
  const size_t hidden = net.hidden_size;
  const size_t heads = dimension(config, "n_head", 12);
  if (hidden % heads != 0) config.reject("n_head", "must divide n_embd");
  const size_t head_size = hidden / heads;
  const ActivationFn activation = read_activation(config, "activation_function", "gelu_new");
  const size_t places = at_most(config, "n_positions", 1024, size_t{1} << 16U);

  ValueId x = net.embed();
  const Weight table = weights.take_tensor(net.prefix() + "wpe.weight", {places, hidden});
  x = net.graph.add(net.prefix() + "placed", x,
                    net.graph.position_embedding(net.prefix() + "wpe", {table}));
  for (size_t i = 0; i < net.layers; ++i) {
    const std::string layer = net.start_layer(i);
    double scale =
        config.get("scale_attn_weights", true) ? 1 / std::sqrt(static_cast<double>(head_size)) : 1;
    if (config.get("scale_attn_by_inverse_layer_idx", false)) scale /= static_cast<double>(i + 1);
    const ValueId qkv = conv1d(net, layer + "attn.c_attn", net.norm(layer + "ln_1", x), 3 * hidden);
    const ValueId q = net.part(layer + "attn.q", qkv, 0, 3);
    const ValueId k = net.part(layer + "attn.k", qkv, 1, 3);
    const ValueId v = net.part(layer + "attn.v", qkv, 2, 3);
    ValueId y =
        net.graph.attention(layer + "attn", q, k, v, {.head_size = head_size, .scale = scale});
    x = net.residual(layer + "attn", x, conv1d(net, layer + "attn.c_proj", y, hidden));

    y = conv1d(net, layer + "mlp.c_fc", net.norm(layer + "ln_2", x),
               dimension(config, "n_inner", 4 * hidden));
    y = conv1d(net, layer + "mlp.c_proj", net.graph.unary(layer + "mlp.act", y, {activation}),
               hidden);
    x = net.residual(layer + "mlp", x, y);
  }
  for (const char* mask : {"attn.bias", "attn.masked_bias"})
    weights.set_aside(mask, "it is the causal mask");
  Model model = net.finish(x, {.max_positions = places});
  model.why_no_longer = "the model has learned no more positions";
  return model;
}

}  // namespace isoline::models
