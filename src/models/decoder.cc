#include "models/decoder.h"

#include <fmt/core.h>

#include <cmath>

#include "base/log.h"

namespace isoline::models {
namespace {

using Role = checkpoint::Module::Role;

constexpr const char* kHead = "lm_head";

// The config and the tensors need not agree on whether there is a wrapper.
std::string prefix_of(const Decoder& decoder, const checkpoint::WeightStore& weights) {
  if (weights.has_matrix("model.embed_tokens")) return "model.";
  const bool wrapped =
      decoder.is_wrapped() || weights.has_matrix("model.language_model.embed_tokens");
  return wrapped ? "model.language_model." : "model.";
}

class Stack {
 public:
  Stack(const Decoder& decoder, graph::Rotary rotary, checkpoint::WeightStore& weights)
      : decoder_(decoder),
        weights_(weights),
        prefix_(prefix_of(decoder, weights)),
        rotary_(std::make_shared<graph::Rotary>(std::move(rotary))),
        network_{.weights = weights,
                 .epsilon = static_cast<float>(
                     positive(decoder.config, "rms_norm_eps", decoder.default_epsilon)),
                 .norm_offset = decoder.norm_offset,
                 .plain = decoder.moe || decoder.delta_net || decoder.is_wrapped()
                              ? Network::Plain::kPossibly
                              : Network::Plain::kIfListed},
        graph_(network_.graph) {}

  graph::Graph build(const std::optional<Tower>& tower) {
    const size_t hidden = decoder_.hidden_size;
    const Weight table = embedding_table(dimension(decoder_.config, "vocab_size"), hidden);
    ValueId x = graph_.embedding(prefix_ + "embed_tokens", {table});
    if (tower) x = graph_.inject(prefix_ + "pictures", x, {.first = 0, .replaces = true});
    for (size_t i = 0; i < decoder_.layers; ++i) {
      const std::string layer = fmt::format("{}layers.{}.", prefix_, i);
      graph_.set_layer(i);
      x = block(layer, i, x);
      if (tower && i < tower->deep_outputs) {
        x = graph_.inject(layer + "deepstack", x, {.first = (i + 1) * hidden, .replaces = false});
      }
    }
    graph_.set_layer(std::nullopt);
    const auto select = [&](ValueId all) {
      return graph_.select_outputs(prefix_ + "outputs", all);
    };
    // An MTP head wants the last norm of every token.
    const bool of_all = decoder_.with_mtp_head;
    const ValueId normed = network_.norm(prefix_ + "norm", of_all ? x : select(x), hidden);
    x = of_all ? select(normed) : normed;
    graph::Graph graph = graph_.finish(graph_.linear(kHead, x, {head(table)}));
    if (of_all) graph.hidden = normed;
    return graph;
  }

  // It shares the embedding and the head of the model that `main` is.
  graph::Graph build_mtp_head(const graph::Graph& main) {
    const size_t hidden = decoder_.hidden_size;
    const ValueId token = network_.norm(
        "mtp.pre_fc_norm_embedding",
        graph_.embedding("mtp.embed_tokens", {*matrix_of(main.nodes.front())}), hidden);
    const ValueId state =
        network_.norm("mtp.pre_fc_norm_hidden", graph_.input("mtp.hidden", {0, hidden}), hidden);
    graph_.set_layer(0);
    ValueId x = network_.linear("mtp.fc", graph_.concat("mtp.both", {token, state}), hidden);
    x = block("mtp.layers.0.", std::nullopt, x);
    graph_.set_layer(std::nullopt);
    x = network_.norm("mtp.norm", graph_.select_outputs("mtp.outputs", x), hidden);
    graph::Graph graph = graph_.finish(graph_.linear(kHead, x, {*matrix_of(main.nodes.back())}));
    graph.hidden = x;
    return graph;
  }

 private:
  // Without an index it has full attention, and an MoE if any layer has.
  ValueId block(const std::string& layer, std::optional<size_t> index, ValueId x) {
    ValueId normed = network_.norm(layer + "input_layernorm", x, decoder_.hidden_size);
    x = graph_.add(layer + "self_attn.residual", x, mix_tokens(layer, index, normed));
    normed = network_.norm(layer + "post_attention_layernorm", x, decoder_.hidden_size);
    return graph_.add(layer + "mlp.residual", x, mix_channels(layer + "mlp", index, normed));
  }

  ValueId mix_tokens(const std::string& layer, std::optional<size_t> index, ValueId x) {
    if (index && decoder_.delta_net && decoder_.delta_net->in_layer[*index]) {
      return decoder_.delta_net->build(network_, layer + "linear_attn", x);
    }
    return attention(layer + "self_attn", x, index ? decoder_.windows[*index] : std::nullopt);
  }

  ValueId mix_channels(const std::string& name, std::optional<size_t> index, ValueId x) {
    if (decoder_.moe && (!index || decoder_.moe->in_layer[*index])) {
      return decoder_.moe->build(network_, name, x);
    }
    if (decoder_.mlp) return decoder_.mlp(network_, name, x);
    return network_.mlp(name, x, dimension(decoder_.config, "intermediate_size"),
                        decoder_.mlp_bias);
  }

  Projections project(const std::string& name, ValueId x) {
    if (decoder_.projections) return decoder_.projections(network_, name, x);
    const auto linear = [&](const char* part, size_t heads) {
      return network_.linear(name + part, x, heads * decoder_.head_size, decoder_.qkv_bias);
    };
    return {linear(".q_proj", (decoder_.gated_attention ? 2 : 1) * decoder_.heads),
            linear(".k_proj", decoder_.kv_heads), linear(".v_proj", decoder_.kv_heads)};
  }

  ValueId attention(const std::string& name, ValueId x, std::optional<size_t> window) {
    const size_t size = decoder_.head_size;
    auto [q, k, v] = project(name, x);
    std::optional<ValueId> gate;
    if (decoder_.gated_attention) {
      gate = graph_.slice(name + ".gate", q, {2 * size, size, size});
      q = graph_.slice(name + ".q", q, {2 * size, 0, size});
    }
    if (decoder_.qk_norm) {
      q = network_.norm(name + ".q_norm", q, size);
      k = network_.norm(name + ".k_norm", k, size);
    }
    q = graph_.rope(name + ".q_rope", q, {rotary_, size});
    k = graph_.rope(name + ".k_rope", k, {rotary_, size});
    ValueId mixed =
        graph_.attention(name, q, k, v,
                         {.head_size = size,
                          .window = window,
                          .cache_scales = weights_.take_cache_scales(name, decoder_.kv_heads)});
    if (gate) mixed = graph_.glu(name + ".gated", *gate, mixed, {ActivationFn::kSigmoid});
    return network_.linear(name + ".o_proj", mixed, decoder_.hidden_size, decoder_.output_bias);
  }

  // A tied checkpoint may keep its one matrix under either name.
  Weight embedding_table(size_t rows, size_t columns) {
    const std::string name = prefix_ + "embed_tokens";
    if (decoder_.tied && !weights_.has_matrix(name) && weights_.has_matrix(kHead)) {
      return weights_.take_matrix({kHead, Role::kHead, rows, columns});
    }
    checkpoint::Module table{name, Role::kEmbedding, rows, columns};
    // Random layers make all tokens alike, which would send them to the same few experts and
    // flatter a benchmark. Embeddings that outweigh the layers keep them apart.
    if (decoder_.moe) table.dummy_gain = 32 * std::sqrt(static_cast<float>(columns));
    return weights_.take_matrix(table);
  }

  // A tied checkpoint may store the head as well. As in transformers, a head that differs wins.
  Weight head(const Weight& table) {
    if (decoder_.tied && !weights_.has_matrix(kHead)) return table;
    Weight stored = weights_.take_matrix({kHead, Role::kHead, table.rows(), table.columns()});
    if (!decoder_.tied) return stored;
    if (weights_.set_aside_if_copy(stored, table)) return table;
    log::warning("tie_word_embeddings is set, but {} differs from the embedding; using both",
                 stored.name());
    return stored;
  }

  const Decoder& decoder_;
  checkpoint::WeightStore& weights_;
  std::string prefix_;
  std::shared_ptr<const graph::Rotary> rotary_;
  Network network_;
  graph::Builder& graph_;
};

}  // namespace

Decoder::Decoder(const JsonFields& fields)
    : outer(fields),
      config(text_config(fields)),
      tied(fields.get("tie_word_embeddings", config.get("tie_word_embeddings", false))),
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
  PositionEncoding positions = read_rotary(config, head_size, rotary);
  weights.set_aside("rotary_emb.inv_freq", "recomputed from the config");
  Model model{.max_positions = positions.max_positions};
  model.long_context = positions.long_context;
  if (tower) model.tower = build_tower(outer, weights, hidden_size, *tower);
  model.graph = Stack(*this, positions.rotary, weights).build(model.tower);
  if (with_mtp_head) {
    model.mtp_head = Stack(*this, positions.rotary, weights).build_mtp_head(model.graph);
  }
  return model;
}

}  // namespace isoline::models
