#include "models/vision/siglip.h"

#include <fmt/core.h>

#include "models/blocks/config.h"

namespace isoline::models::vision {

ValueId SiglipEncoder::build_tower(Network& net, const JsonFields& config,
                                   const std::string& prefix) {
  net.epsilon = static_cast<float>(positive(config, "layer_norm_eps", 1e-6));
  net.plain = Network::Plain::kUsually;
  net.norm_kind = graph::Norm::Kind::kLayer;
  net.norm_bias = true;
  const size_t hidden = dimension(config, "hidden_size");
  const size_t heads = dimension(config, "num_attention_heads");
  if (hidden % heads != 0) config.reject("num_attention_heads", "must divide hidden_size");
  if (config.get<size_t>("num_channels", 3) != 3) config.reject("num_channels", "must be 3");
  const ActivationFn activation = read_activation(config, "hidden_act", "gelu_pytorch_tanh");
  patch_size_ = at_most(config, "patch_size", std::nullopt, 64);
  const size_t image_size = at_most(config, "image_size", 224, 4096);
  if (image_size % patch_size_ != 0)
    config.reject("image_size", "must be a multiple of patch_size");
  patches_a_side_ = image_size / patch_size_;

  // A patch's features are its pixels, and then its row of the table of positions.
  const std::string name = prefix + "embeddings.";
  host_weights = {net.weights.take_tensor(name + "position_embedding.weight",
                                          {patches_a_side_ * patches_a_side_, hidden})};
  graph::Linear embed{net.weights.take_tensor(name + "patch_embedding.weight",
                                              {hidden, 3, patch_size_, patch_size_})};
  embed.bias = net.weights.take_vector(name + "patch_embedding.bias", hidden);
  const size_t pixels = embed.weight.columns();
  ValueId x = net.graph.linear(name + "patch_embedding",
                               net.graph.input(name + "pixels", {0, pixels}), embed);
  x = net.graph.add(name + "placed", x, net.graph.input(name + "positions", {pixels, hidden}));

  for (size_t i = 0; i < at_most(config, "num_hidden_layers", 12, kMaxLayers); ++i) {
    net.graph.set_layer(i);
    const std::string layer = fmt::format("{}encoder.layers.{}.", prefix, i);
    const auto linear = [&](const char* part, ValueId input, size_t outputs) {
      return net.linear(layer + part, input, outputs, /*bias=*/true);
    };
    ValueId y = net.norm(layer + "layer_norm1", x);
    const ValueId q = linear("self_attn.q_proj", y, hidden);
    const ValueId k = linear("self_attn.k_proj", y, hidden);
    const ValueId v = linear("self_attn.v_proj", y, hidden);
    y = net.graph.attention(layer + "self_attn", q, k, v,
                            {.head_size = hidden / heads, .causal = false});
    x = net.residual(layer + "self_attn", x, linear("self_attn.out_proj", y, hidden));
    y = linear("mlp.fc1", net.norm(layer + "layer_norm2", x),
               dimension(config, "intermediate_size", 3072));
    y = linear("mlp.fc2", net.graph.unary(layer + "mlp.activation", y, {activation}), hidden);
    x = net.residual(layer + "mlp", x, y);
  }
  net.graph.set_layer(std::nullopt);
  net.weights.set_aside(prefix + "head", "only patches are used");
  return net.norm(prefix + "post_layernorm", x);
}

Encoder::PatchReader SiglipEncoder::load_patch_reader() const {
  return [this, table = host_weights[0].read_rows(0, host_weights[0].rows())](
             const media::EncoderInput& input, size_t row, size_t column, std::span<float> out) {
    auto next = out.begin();
    for (size_t channel = 0; channel < 3; ++channel) {
      for (size_t y = row * patch_size_; y < (row + 1) * patch_size_; ++y) {
        for (size_t x = column * patch_size_; x < (column + 1) * patch_size_; ++x)
          *next++ = input.value(0, x, y, channel);
      }
    }
    std::ranges::copy(table.row(row * patches_a_side_ + column), next);
  };
}

}  // namespace isoline::models::vision
