#include "models/blocks/latent_attention.h"

#include <fmt/core.h>

#include <cstring>

#include "base/json.h"
#include "models/blocks/attention.h"
#include "models/blocks/config.h"

namespace isoline::models {
namespace {

constexpr size_t kMaxLatentSize = 4096;
constexpr float kLatentEpsilon = 1e-6F;  // transformers does not give these norms the config's.

size_t even_size(const JsonFields& config, const char* key) {
  const size_t size = at_most(config, key, std::nullopt, kMaxLatentSize);
  if (size % 2 != 0) config.reject(key, "must be even");
  return size;
}

// A family that states the turned share of a head states it of the whole query.
PositionEncoding read_latent_rotary(const JsonFields& config, RotaryStyle style) {
  const size_t turned = even_size(config, "qk_rope_head_dim");
  const size_t whole = style.share ? turned + even_size(config, "qk_nope_head_dim") : turned;
  if (style.share) style.share = static_cast<double>(turned) / static_cast<double>(whole);
  PositionEncoding encoding = read_rotary(config, whole, style);
  if (2 * encoding.rotary.frequencies.size() != turned)
    config.reject("qk_rope_head_dim", "disagrees with partial_rotary_factor");
  if (encoding.long_context) config.reject("rope_scaling", "must not be longrope");
  return encoding;
}

// Some rows of `whole`, or their transpose. If it is quantized, they are its values in float32.
Weight block_of(const Weight& whole, Range rows, bool is_transposed) {
  const size_t columns = whole.columns();
  const size_t size = size_of(whole.dtype());
  const auto read = [=](size_t first, std::span<std::byte> out) {
    std::vector<std::byte> stored;
    whole.read_rows(rows.first, rows.count, whole.dtype(), stored);
    for (size_t i = first; i < first + out.size() / size; ++i) {
      const size_t source = is_transposed ? i % rows.count * columns + i / rows.count : i;
      std::memcpy(&out[(i - first) * size], &stored[source * size], size);
    }
  };
  return {fmt::format("{}[{}:{}]", whole.name(), rows.first, rows.end()), whole.dtype(),
          is_transposed ? columns : rows.count, is_transposed ? rows.count : columns, read};
}

ValueId latent_norm(Network& network, const std::string& name, ValueId x) {
  const Weight gains = network.weights.take_vector(name + ".weight", network.graph.width(x));
  return network.graph.norm(name, x, {gains, kLatentEpsilon});
}

}  // namespace

LatentAttention::LatentAttention(const JsonFields& config, const RotaryStyle& style)
    : positions(read_latent_rotary(config, style)),
      heads_(at_most(config, "num_attention_heads", std::nullopt, 1024)),
      rank_(even_size(config, "kv_lora_rank")),
      turned_(even_size(config, "qk_rope_head_dim")),
      unturned_(even_size(config, "qk_nope_head_dim")),
      value_size_(even_size(config, "v_head_dim")),
      bias_(config.get("attention_bias", false)),
      rotary_(std::make_shared<graph::Rotary>(positions.rotary)) {
  if (config.has("q_lora_rank")) query_rank_ = dimension(config, "q_lora_rank");
  if (config.get("rope_interleave", true)) rotary_->short_distance = 1;
  if (config.get("num_key_value_heads", heads_) != heads_)
    config.reject("num_key_value_heads", "must equal num_attention_heads");
  if (!config.get("is_causal", true)) config.reject("is_causal", "must be true");
  for (const char* key : {"index_topk", "per_layer_config"}) {
    if (config.has(key)) config.reject(key, "is not supported");
  }
}

ValueId LatentAttention::operator()(Network& network, const std::string& name, ValueId x) const {
  graph::Builder& graph = network.graph;
  const size_t cached = turned_ + rank_;
  const size_t expanded = unturned_ + value_size_;
  const Weight both = network.matrix(name + ".kv_b_proj", heads_ * expanded, rank_);
  graph::HeadLinear enter{{}, unturned_ + turned_, {0, unturned_}, {unturned_, turned_}};
  graph::HeadLinear leave{{}, cached, {turned_, rank_}, {0, 0}};
  for (size_t head = 0; head < heads_; ++head) {
    enter.matrices.push_back(block_of(both, {head * expanded, unturned_}, true));
    leave.matrices.push_back(block_of(both, {head * expanded + unturned_, value_size_}, false));
  }

  const ValueId k = keys(network, name, x);
  ValueId q = graph.head_linear(name + ".q_latent", queries(network, name, x), std::move(enter));
  q = graph.rope(name + ".q_rope", q, {rotary_, cached});
  graph::AttentionOptions options{cached};
  options.cache_scales = network.weights.take_cache_scales(name, 1);
  options.cache_scales.values = options.cache_scales.keys;
  options.scale = positions.latent_gain / std::sqrt(static_cast<double>(unturned_ + turned_));
  ValueId y = graph.attention(name, with_query_gains(network, name, q, positions), k, k, options);
  y = graph.head_linear(name + ".kv_b_proj", y, std::move(leave));
  return network.linear(name + ".o_proj", y, graph.width(x), bias_);
}

ValueId LatentAttention::queries(Network& network, const std::string& name, ValueId x) const {
  const size_t width = heads_ * (unturned_ + turned_);
  if (!query_rank_) return network.linear(name + ".q_proj", x, width);
  x = network.linear(name + ".q_a_proj", x, *query_rank_, bias_);
  return network.linear(name + ".q_b_proj", latent_norm(network, name + ".q_a_layernorm", x),
                        width);
}

ValueId LatentAttention::keys(Network& network, const std::string& name, ValueId x) const {
  graph::Builder& graph = network.graph;
  const size_t width = rank_ + turned_;
  const ValueId both = network.linear(name + ".kv_a_proj_with_mqa", x, width, bias_);
  const ValueId latent = latent_norm(network, name + ".kv_a_layernorm",
                                     graph.slice(name + ".latent", both, {width, 0, rank_}));
  const ValueId key = graph.slice(name + ".k", both, {width, rank_, turned_});
  return graph.rope(name + ".k_rope", graph.concat(name + ".kv", {key, latent}), {rotary_, width});
}

}  // namespace isoline::models
