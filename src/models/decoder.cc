#include "models/decoder.h"

#include <fmt/core.h>

#include "base/log.h"
#include "graph/builder.h"
#include "models/rotary.h"

namespace isoline::models {
namespace {

using graph::ValueId;
using graph::Weight;
using Role = checkpoint::Module::Role;

constexpr const char* kTable = "model.embed_tokens";
constexpr const char* kHead = "lm_head";

class Network {
 public:
  Network(const Decoder& decoder, graph::Rotary rotary, checkpoint::WeightStore& weights)
      : decoder_(decoder),
        weights_(weights),
        rotary_(std::make_shared<graph::Rotary>(std::move(rotary))),
        epsilon_(static_cast<float>(positive(decoder.config, "rms_norm_eps", 1e-6))),
        tied_(decoder.config.get("tie_word_embeddings", false)) {}

  graph::Graph build() {
    const size_t hidden = decoder_.hidden_size;
    const Weight table = embedding_table(dimension(decoder_.config, "vocab_size"), hidden);
    ValueId x = graph_.embedding(kTable, {table});
    for (size_t i = 0; i < decoder_.layers; ++i) {
      const std::string layer = fmt::format("model.layers.{}.", i);
      graph_.set_layer(i);
      ValueId normed = norm(layer + "input_layernorm", x, hidden);
      x = graph_.add(layer + "self_attn.residual", x,
                     attention(layer + "self_attn", normed, decoder_.windows[i]));
      normed = norm(layer + "post_attention_layernorm", x, hidden);
      x = graph_.add(layer + "mlp.residual", x, mlp(layer + "mlp", normed));
    }
    graph_.set_layer(std::nullopt);
    x = norm("model.norm", graph_.select_outputs("model.outputs", x), hidden);
    return graph_.finish(graph_.linear(kHead, x, {head(table)}));
  }

 private:
  ValueId attention(const std::string& name, ValueId x, std::optional<size_t> window) {
    const size_t size = decoder_.head_size;
    ValueId q = linear(name + ".q_proj", x, decoder_.heads * size, decoder_.qkv_bias);
    ValueId k = linear(name + ".k_proj", x, decoder_.kv_heads * size, decoder_.qkv_bias);
    const ValueId v = linear(name + ".v_proj", x, decoder_.kv_heads * size, decoder_.qkv_bias);
    if (decoder_.qk_norm) {
      q = norm(name + ".q_norm", q, size);
      k = norm(name + ".k_norm", k, size);
    }
    q = graph_.rope(name + ".q_rope", q, {rotary_, size});
    k = graph_.rope(name + ".k_rope", k, {rotary_, size});
    const ValueId mixed =
        graph_.attention(name, q, k, v,
                         {.head_size = size,
                          .window = window,
                          .cache_scales = weights_.take_cache_scales(name, decoder_.kv_heads)});
    return linear(name + ".o_proj", mixed, decoder_.hidden_size, decoder_.output_bias);
  }

  ValueId mlp(const std::string& name, ValueId x) {
    const size_t width = dimension(decoder_.config, "intermediate_size");
    const ValueId gate = linear(name + ".gate_proj", x, width, decoder_.mlp_bias);
    const ValueId up = linear(name + ".up_proj", x, width, decoder_.mlp_bias);
    return linear(name + ".down_proj", graph_.swiglu(name + ".gate_up", gate, up),
                  decoder_.hidden_size, decoder_.mlp_bias);
  }

  // A tied checkpoint may keep its one matrix under either name.
  Weight embedding_table(size_t rows, size_t columns) {
    if (tied_ && !weights_.has_matrix(kTable) && weights_.has_matrix(kHead)) {
      return weights_.take_matrix({kHead, Role::kHead, rows, columns});
    }
    return weights_.take_matrix({kTable, Role::kEmbedding, rows, columns});
  }

  // A tied checkpoint may store the head as well. As in transformers, a head that differs wins.
  Weight head(const Weight& table) {
    if (tied_ && !weights_.has_matrix(kHead)) return table;
    Weight stored = weights_.take_matrix({kHead, Role::kHead, table.rows(), table.columns()});
    if (!tied_) return stored;
    if (weights_.set_aside_if_copy(stored, table)) return table;
    log::warning("tie_word_embeddings is set, but {} differs from the embedding; using both",
                 stored.name());
    return stored;
  }

  ValueId linear(const std::string& name, ValueId x, size_t outputs, bool bias) {
    graph::Linear op{weights_.take_matrix({name, Role::kProjection, outputs, graph_.width(x)})};
    if (bias) op.bias = weights_.take_vector(name + ".bias", outputs);
    return graph_.linear(name, x, std::move(op));
  }

  ValueId norm(const std::string& name, ValueId x, size_t size) {
    return graph_.rms_norm(name, x, {weights_.take_vector(name + ".weight", size), epsilon_});
  }

  const Decoder& decoder_;
  checkpoint::WeightStore& weights_;
  std::shared_ptr<const graph::Rotary> rotary_;
  float epsilon_;
  bool tied_;
  graph::Builder graph_;
};

}  // namespace

Decoder::Decoder(const JsonFields& fields)
    : config(fields),
      layers(dimension(config, "num_hidden_layers")),
      hidden_size(dimension(config, "hidden_size")),
      heads(dimension(config, "num_attention_heads")),
      kv_heads(dimension(config, "num_key_value_heads", heads)),
      head_size(dimension(config, "head_dim", hidden_size / heads)) {
  if (layers > kMaxLayers) {
    config.reject("num_hidden_layers", fmt::format("is {}; the limit is {}", layers, kMaxLayers));
  }
  if (heads * head_size > kMaxDimension) {
    config.reject("head_dim", fmt::format("times the number of heads exceeds {}", kMaxDimension));
  }
  if (heads % kv_heads != 0) {
    config.reject("num_key_value_heads",
                  fmt::format("is {}, which does not divide {} heads", kv_heads, heads));
  }
  const auto activation = config.get<std::string>("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    config.reject("hidden_act", fmt::format("is '{}'; only silu is supported", activation));
  }
  if (!config.get("is_causal", true)) config.reject("is_causal", "is supported only as true");
  if (config.get("use_bidirectional_attention", false)) {
    config.reject("use_bidirectional_attention", "is not supported");
  }
  for (const char* key : {"per_layer_config", "dual_chunk_attention_config"}) {
    if (config.has(key)) config.reject(key, "is not supported");
  }
  windows.resize(layers);
}

Model Decoder::build(checkpoint::WeightStore& weights) const {
  PositionEncoding positions = read_rotary(config, head_size);
  weights.set_aside(".rotary_emb.inv_freq", "recomputed from the config");
  return {.graph = Network(*this, std::move(positions.rotary), weights).build(),
          .max_positions = positions.max_positions};
}

}  // namespace isoline::models
