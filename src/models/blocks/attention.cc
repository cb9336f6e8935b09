#include "models/blocks/attention.h"

#include "base/error.h"
#include "models/blocks/config.h"

namespace isoline::models {
namespace {

size_t read_head_size(const JsonFields& config, size_t heads, std::optional<size_t> fallback) {
  const size_t size =
      dimension(config, "head_dim", fallback.value_or(dimension(config, "hidden_size") / heads));
  if (heads * size > kMaxDimension) {
    config.reject("head_dim", fmt::format("times the number of heads exceeds {}", kMaxDimension));
  }
  return size;
}

}  // namespace

Attention::Attention(const JsonFields& config, const Style& style)
    : heads(dimension(config, "num_attention_heads")),
      kv_heads(dimension(config, "num_key_value_heads", style.kv_heads.value_or(heads))),
      head_size(read_head_size(config, heads, style.head_size)),
      positions(read_rotary(config, head_size, style.rotary)),
      style_(style),
      is_causal_(config.get("is_causal", true)),
      rotary_(std::make_shared<graph::Rotary>(positions.rotary)) {
  if (heads % kv_heads != 0) {
    config.reject("num_key_value_heads",
                  fmt::format("is {}, which does not divide {} heads", kv_heads, heads));
  }
  require_false(config, "use_bidirectional_attention");
  for (const char* key : {"dual_chunk_attention_config", "per_layer_config"}) {
    if (config.has(key)) config.reject(key, "is not supported");
  }
}

ValueId Attention::operator()(Network& network, const std::string& name, ValueId x,
                              Window window) const {
  const ValueId mixed = attend(network, name, project(network, name, x), window);
  return network.linear(name + ".o_proj", mixed, network.graph.width(x), style_.output_bias);
}

ValueId Attention::gated(Network& network, const std::string& name, ValueId x) const {
  const ValueId both = network.linear(name + ".q_proj", x, 2 * heads * head_size, style_.qkv_bias);
  const ValueId k = network.linear(name + ".k_proj", x, kv_heads * head_size, style_.qkv_bias);
  const ValueId v = network.linear(name + ".v_proj", x, kv_heads * head_size, style_.qkv_bias);
  const ValueId gate =
      network.graph.slice(name + ".gate", both, {2 * head_size, head_size, head_size});
  const ValueId q = network.graph.slice(name + ".q", both, {2 * head_size, 0, head_size});
  ValueId y = attend(network, name, {q, k, v});
  y = network.graph.glu(name + ".gated", gate, y, {ActivationFn::kSigmoid});
  return network.linear(name + ".o_proj", y, network.graph.width(x), style_.output_bias);
}

ValueId Attention::attend(Network& network, const std::string& name, Qkv qkv, Window window) const {
  auto [q, k, v] = qkv;
  if (style_.qk_norm) {
    q = network.norm(name + ".q_norm", q, head_size);
    k = network.norm(name + ".k_norm", k, head_size);
  }
  q = rotate(network, name + ".q_rope", q);
  k = rotate(network, name + ".k_rope", k);
  return mix(network, name, {q, k, v}, window);
}

Attention::Qkv Attention::project(Network& network, const std::string& name, ValueId x) const {
  const auto linear = [&](const char* part, size_t count) {
    return network.linear(name + part, x, count * head_size, style_.qkv_bias);
  };
  return {linear(".q_proj", heads), linear(".k_proj", kv_heads), linear(".v_proj", kv_heads)};
}

ValueId Attention::rotate(Network& network, const std::string& name, ValueId x) const {
  return style_.rotates ? network.graph.rope(name, x, {rotary_, head_size}) : x;
}

ValueId Attention::mix(Network& network, const std::string& name, Qkv qkv, Window window) const {
  if (window && !is_causal_ && !style_.slides_both_ways)
    fail("{}: a sliding window needs is_causal to be true", name);
  graph::AttentionOptions options{head_size, window};
  options.cache_scales = network.weights.take_cache_scales(name, kv_heads);
  options.causal = is_causal_;
  options.scale = style_.scale;
  options.sees_whole_images = style_.sees_whole_images;
  if (style_.has_sinks) options.sinks = network.weights.take_vector(name + ".sinks", heads);
  const ValueId queries = with_query_gains(network, name, qkv.queries, positions);
  return network.graph.attention(name, queries, qkv.keys, qkv.values, options);
}

ValueId with_query_gains(Network& network, const std::string& name, ValueId queries,
                         const PositionEncoding& positions) {
  if (!positions.query_gains) return queries;
  const ValueId gains = network.graph.position_embedding(name + ".gains", *positions.query_gains);
  return network.graph.mul(name + ".q_gained", gains, queries);
}

}  // namespace isoline::models
