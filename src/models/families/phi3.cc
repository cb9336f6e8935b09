// Phi-3 and Phi-4. Projections of one input are stored as one matrix.

#include "models/blocks/attention.h"
#include "models/blocks/language_model.h"

namespace isoline::models {
namespace {

ValueId fused_attention(LanguageModel& net, const Attention& attention, const std::string& name,
                        ValueId x, Attention::Window window) {
  const size_t queries = attention.heads * attention.head_size;
  const size_t keys = attention.kv_heads * attention.head_size;
  const size_t width = queries + 2 * keys;
  const ValueId all = net.linear(name + ".qkv_proj", x, width);
  const Attention::Qkv qkv{net.graph.slice(name + ".q", all, {width, 0, queries}),
                           net.graph.slice(name + ".k", all, {width, queries, keys}),
                           net.graph.slice(name + ".v", all, {width, queries + keys, keys})};
  return net.linear(name + ".o_proj", attention.attend(net, name, qkv, window), net.hidden_size);
}

ValueId fused_mlp(LanguageModel& net, const std::string& name, ValueId x) {
  const size_t inner = dimension(net.config, "intermediate_size");
  const ValueId both = net.linear(name + ".gate_up_proj", x, 2 * inner);
  const ValueId gate = net.part(name + ".gate", both, 0, 2);
  const ValueId up = net.part(name + ".up", both, 1, 2);
  return net.linear(name + ".down_proj", net.graph.glu(name + ".gated", gate, up), net.hidden_size);
}

}  // namespace

Model phi3(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  LanguageModel net(config, weights, options, {.epsilon = 1e-5});
  require_silu(config);
  const Attention attention(config, {.rotary{.share = 1}});
  Attention::Window window;
  if (config.has("sliding_window")) window = dimension(config, "sliding_window");

  ValueId x = net.embed();
  for (size_t i = 0; i < net.layers; ++i) {
    const std::string layer = net.start_layer(i);
    ValueId y = net.norm(layer + "input_layernorm", x);
    y = fused_attention(net, attention, layer + "self_attn", y, window);
    x = net.residual(layer + "self_attn", x, y);
    y = fused_mlp(net, layer + "mlp", net.norm(layer + "post_attention_layernorm", x));
    x = net.residual(layer + "mlp", x, y);
  }
  return net.finish(x, attention.positions);
}

}  // namespace isoline::models
