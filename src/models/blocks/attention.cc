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
  if (config.get("use_bidirectional_attention", false)) {
    config.reject("use_bidirectional_attention", "is not supported");
  }
  if (config.has("dual_chunk_attention_config")) {
    config.reject("dual_chunk_attention_config", "is not supported");
  }
}

ValueId Attention::operator()(Network& network, const std::string& name, ValueId x,
                              Window window) const {
  const auto project = [&](const char* part, size_t count) {
    return network.linear(name + part, x, count * head_size, style_.qkv_bias);
  };
  const Qkv qkv{project(".q_proj", heads), project(".k_proj", kv_heads),
                project(".v_proj", kv_heads)};
  const ValueId mixed = attend(network, name, qkv, window);
  return network.linear(name + ".o_proj", mixed, network.graph.width(x), style_.output_bias);
}

ValueId Attention::attend(Network& network, const std::string& name, Qkv qkv, Window window) const {
  if (window && !is_causal_) fail("{}: a sliding window needs is_causal to be true", name);
  auto [q, k, v] = qkv;
  if (style_.qk_norm) {
    q = network.norm(name + ".q_norm", q, head_size);
    k = network.norm(name + ".k_norm", k, head_size);
  }
  q = network.graph.rope(name + ".q_rope", q, {rotary_, head_size});
  k = network.graph.rope(name + ".k_rope", k, {rotary_, head_size});
  return network.graph.attention(
      name, q, k, v,
      {head_size, window, network.weights.take_cache_scales(name, kv_heads), is_causal_});
}

}  // namespace isoline::models
