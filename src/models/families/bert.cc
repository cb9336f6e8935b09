#include <fmt/core.h>

#include "base/json.h"
#include "models/blocks/config.h"
#include "models/blocks/network.h"
#include "models/model.h"

namespace isoline::models {
namespace {

// BERT and its kin differ in little but their names.
struct BertNames {
  const char* prefix;  // Of a checkpoint that has a head.
  const char* layers = "encoder.layer";
  std::array<const char*, 3> qkv{"attention.self.query", "attention.self.key",
                                 "attention.self.value"};
  const char* attention_output = "attention.output.dense";
  const char* attention_norm = "attention.output.LayerNorm";
  const char* up = "intermediate.dense";
  const char* down = "output.dense";
  const char* mlp_norm = "output.LayerNorm";

  const char* layers_key = "num_hidden_layers";
  const char* hidden_key = "hidden_size";
  const char* heads_key = "num_attention_heads";
  const char* width_key = "intermediate_size";
  const char* activation_key = "hidden_act";
};

class Bert : Network {
 public:
  Bert(const JsonFields& config, WeightStore& store, const BertNames& names)
      : Network{store, static_cast<float>(positive(config, "layer_norm_eps", 1e-12)), 0,
                Plain::kIfListed},
        config_(config),
        names_(names),
        prefix_(store.has_matrix("embeddings.word_embeddings") ? "" : names.prefix),
        hidden_(dimension(config, names.hidden_key, 768)),
        heads_(dimension(config, names.heads_key, 12)) {
    if (hidden_ % heads_ != 0) config.reject(names.heads_key, "must divide the hidden size");
    if (config.get<std::string>("position_embedding_type", "absolute") != "absolute")
      config.reject("position_embedding_type", "must be absolute");
    for (const char* key : {"is_decoder", "add_cross_attention"}) require_false(config, key);
  }

  const std::string& prefix() const { return prefix_; }

  Model encode(size_t types, std::optional<int32_t> padding) {
    const std::string name = prefix_ + "embeddings.";
    const Weight words =
        weights.take_matrix({name + "word_embeddings", checkpoint::Module::Role::kEmbedding,
                             dimension(config_, "vocab_size"), hidden_});
    ValueId x = graph.embedding(name + "word_embeddings", {words});
    x = layer_norm(name + "LayerNorm", graph.inject(name + "positions", x, {0, false}));

    for (size_t i = 0; i < at_most(config_, names_.layers_key, 12, kMaxLayers); ++i) {
      graph.set_layer(i);
      const std::string layer = fmt::format("{}{}.{}.", prefix_, names_.layers, i);
      x = layer_norm(layer + names_.attention_norm,
                     residual(layer + "attention", x, attend(layer, x)));
      x = layer_norm(layer + names_.mlp_norm, residual(layer + "mlp", x, mlp(layer, x)));
    }
    graph.set_layer(std::nullopt);

    Model model;
    model.graph = graph.finish(graph.select_outputs(prefix_ + "outputs", x));
    const size_t places = at_most(config_, "max_position_embeddings", 512, size_t{1} << 16U);
    if (padding && (*padding < 0 || std::cmp_greater_equal(*padding + int64_t{1}, places)))
      config_.reject("pad_token_id", "leaves no position for a token");
    model.max_positions = places - (padding ? *padding + 1 : 0);
    const auto table = [&](const char* which, size_t rows) {
      return weights.take_tensor(name + which + "_embeddings.weight", {rows, hidden_});
    };
    model.why_no_longer = "the model has learned no more positions";
    model.learned_positions = {table("position", places), std::nullopt, padding};
    if (types > 0) model.learned_positions->types = table("token_type", types);
    return model;
  }

  // A classifier of texts has one hidden layer, and one of tokens has none. Any other head is left
  // out.
  Model finish(Model model, const std::string& hidden, Dense::Activation between,
               const std::string& output) {
    const auto dense = [&](const std::string& name, size_t outputs) {
      return Dense{matrix(name, outputs, hidden_), weights.take_vector(name + ".bias", outputs)};
    };
    if (classifies_tokens(config_)) {
      model.classifier = {dense("classifier", read_labels(config_).size())};
    } else if (is_classifier(config_)) {
      model.classifier = {dense(hidden, hidden_), dense(output, read_labels(config_).size())};
      model.classifier.front().activation = between;
    }
    for (const char* head :
         {"pooler", "cls", "lm_head", "vocab_transform", "vocab_layer_norm", "vocab_projector"}) {
      weights.set_aside(head, "pooling has no use for it");
    }
    for (const char* ids : {"position_ids", "token_type_ids"})
      weights.set_aside(ids, "it only counts");
    return model;
  }

 private:
  ValueId attend(const std::string& layer, ValueId x) {
    std::array<ValueId, 3> qkv{};
    for (size_t i = 0; i < qkv.size(); ++i)
      qkv[i] = linear(layer + names_.qkv[i], x, hidden_, true);
    x = graph.attention(layer + "attention", qkv[0], qkv[1], qkv[2],
                        {.head_size = hidden_ / heads_, .causal = false});
    return linear(layer + names_.attention_output, x, hidden_, true);
  }

  ValueId mlp(const std::string& layer, ValueId x) {
    const ActivationFn fn = read_activation(config_, names_.activation_key, "gelu");
    x = linear(layer + names_.up, x, dimension(config_, names_.width_key, 3072), true);
    return linear(layer + names_.down, graph.unary(layer + "activation", x, {fn}), hidden_, true);
  }

  // The first checkpoints have TensorFlow's names.
  ValueId layer_norm(const std::string& name, ValueId x) {
    const bool is_old = weights.has_prefix(name + ".gamma");
    graph::Norm op{weights.take_vector(name + (is_old ? ".gamma" : ".weight"), hidden_), epsilon};
    op.kind = graph::Norm::Kind::kLayer;
    op.bias = weights.take_vector(name + (is_old ? ".beta" : ".bias"), hidden_);
    return graph.norm(name, x, std::move(op));
  }

  const JsonFields& config_;
  BertNames names_;
  std::string prefix_;
  size_t hidden_;
  size_t heads_;
};

}  // namespace

Model bert(const JsonFields& config, WeightStore& weights, const BuildOptions& /*options*/) {
  Bert net(config, weights, {"bert."});
  return net.finish(net.encode(dimension(config, "type_vocab_size", 2), std::nullopt),
                    net.prefix() + "pooler.dense", Dense::Activation::kTanh, "classifier");
}

Model roberta(const JsonFields& config, WeightStore& weights, const BuildOptions& /*options*/) {
  Bert net(config, weights, {"roberta."});
  return net.finish(
      net.encode(dimension(config, "type_vocab_size", 2), config.get("pad_token_id", 1)),
      "classifier.dense", Dense::Activation::kTanh, "classifier.out_proj");
}

Model distilbert(const JsonFields& config, WeightStore& weights, const BuildOptions& /*options*/) {
  const JsonFields fixed = config.with("layer_norm_eps", 1e-12);
  Bert net(fixed, weights,
           {.prefix = "distilbert.",
            .layers = "transformer.layer",
            .qkv = {"attention.q_lin", "attention.k_lin", "attention.v_lin"},
            .attention_output = "attention.out_lin",
            .attention_norm = "sa_layer_norm",
            .up = "ffn.lin1",
            .down = "ffn.lin2",
            .mlp_norm = "output_layer_norm",
            .layers_key = "n_layers",
            .hidden_key = "dim",
            .heads_key = "n_heads",
            .width_key = "hidden_dim",
            .activation_key = "activation"});
  return net.finish(net.encode(0, std::nullopt), "pre_classifier", Dense::Activation::kRelu,
                    "classifier");
}

}  // namespace isoline::models
