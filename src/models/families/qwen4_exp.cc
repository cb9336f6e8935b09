// Qwen4-Exp (Qwen3.8-Flash-Next): Qwen3.5's MoE, with several residual streams and a table of
// n-grams. Its sparse indexer is left out, so it serves the lengths at which that keeps every key.

#include <fmt/core.h>

#include <set>

#include "base/json.h"
#include "models/blocks/attention.h"
#include "models/blocks/delta_net.h"
#include "models/blocks/language_model.h"
#include "models/blocks/moe.h"
#include "models/qwen_vision/encoder.h"

namespace isoline::models {
namespace {

using Streams = std::vector<ValueId>;

Weight filled(const std::string& name, size_t rows, size_t columns, float value) {
  Matrix values(rows, columns);
  std::ranges::fill(values.values(), value);
  return checkpoint::weight_of(name, std::move(values));
}

// With zeros between the taps, which is what a dilation means.
Weight dilated(const Weight& taps, size_t dilation) {
  const size_t columns = (taps.columns() - 1) * dilation + 1;
  const auto read = [=](size_t first, std::span<std::byte> out) {
    const Matrix stored = taps.read_rows(first / columns, out.size() / sizeof(float) / columns);
    Matrix spread(stored.rows(), columns);
    for (size_t row = 0; row < stored.rows(); ++row) {
      for (size_t i = 0; i < taps.columns(); ++i)
        spread.row(row)[i * dilation] = stored.row(row)[i];
    }
    std::ranges::copy(std::as_bytes(spread.values()), out.begin());
  };
  return {taps.name(), DType::kF32, taps.rows(), columns, read};
}

DeltaNet read_delta_net(const JsonFields& config, size_t layers) {
  JsonFields plain = config;
  if (config.has("layer_types")) {
    std::vector<std::string> types = config.list<std::string>("layer_types");
    std::ranges::replace(types, std::string("indexed_attention"), std::string("full_attention"));
    plain = config.with("layer_types", types);
  }
  const bool by_sigmoid = config.get<std::string>("output_gate_type") == "sigmoid";
  DeltaNet delta_net(by_sigmoid ? plain.with("output_gate_type", nullptr) : plain, layers);
  if (by_sigmoid) delta_net.gate = ActivationFn::kSigmoid;
  return delta_net;
}

class Qwen4Exp : LanguageModel {
 public:
  Qwen4Exp(const JsonFields& whole, WeightStore& store, const BuildOptions& options)
      : LanguageModel(whole, store, options,
                      {.norm_offset = 1, .has_experts = true, .names{.norm = nullptr}}),
        count_(at_most(config, "hc_count", 4, 16)) {}

  Model build(const std::shared_ptr<const Encoder>& encoder) {
    const bool bias = config.get("attention_bias", false);
    const Attention attention(config, {.kv_heads = 2,
                                       .head_size = 256,
                                       .qkv_bias = bias,
                                       .output_bias = bias,
                                       .qk_norm = true,
                                       .rotary{.share = 1, .sections = {11, 11, 10}}});
    const DeltaNet delta_net = read_delta_net(config, layers);
    MoE moe(config, layers);
    moe.renormalize = config.get("norm_topk_prob", true);
    moe.shared_width = dimension(config, "shared_expert_intermediate_size");
    const std::vector<size_t> with_ngrams = config.list<size_t>("ple_layer_ids");
    for (const size_t number : with_ngrams) {
      if (number < 1 || number > layers) config.reject("ple_layer_ids", "must count layers from 1");
    }

    Streams streams(count_, with_ngrams.empty() ? embed(encoder) : embed_beside_ngrams());
    for (size_t i = 0; i < layers; ++i) {
      const std::string layer = start_layer(i);
      if (std::ranges::count(with_ngrams, i + 1) > 0) add_ngrams(layer + "ple", streams);
      connect(layer + "attn_hyper_connection", streams, [&](ValueId x) {
        return delta_net.in_layer[i] ? delta_net(*this, layer + "linear_attn", x)
                                     : attention.gated(*this, layer + "self_attn", x);
      });
      connect(layer + "mlp_hyper_connection", streams,
              [&](ValueId x) { return moe(*this, layer + "mlp", x); });
    }
    graph.set_layer(std::nullopt);
    weights.set_aside("self_attn.indexer", "at the lengths that are served, it keeps every key");
    weights.set_aside("mtp", "this family's MTP head is not supported");

    Model model =
        finish(mix(prefix() + "hyper_connection_mixer", streams).first, attention.positions);
    model.max_positions = std::min(model.max_positions, dimension(config, "indexer_budget"));
    model.why_no_longer =
        "beyond indexer_budget it needs its sparse indexer, which is not implemented";
    model.encoder = encoder;
    model.encoder_modules = {qwen_vision::kModule};
    model.ngrams = std::move(ngrams_);
    return model;
  }

 private:
  // Every token has features, so they must say whether it is of an image; see Model::ngrams.
  ValueId embed_beside_ngrams() {
    const ValueId x = embed();
    const ValueId is_text = features(prefix() + "is_text", hidden_size, 1, 1);
    next_feature_ = hidden_size + 1;
    return graph.inject(prefix() + "pictures", graph.mul(prefix() + "text", is_text, x),
                        {0, /*replaces=*/false});
  }

  // The steps of a check or a benchmark have no features, and get the fallback.
  ValueId features(const std::string& name, size_t first, size_t width, float fallback) {
    const ValueId x =
        graph.position_embedding(name + ".fallback", {filled(name, 1, width, fallback)});
    return graph.inject(name, x, {first, /*replaces=*/true});
  }

  Streams split(const std::string& name, ValueId all) {
    Streams parts;
    for (size_t i = 0; i < count_; ++i)
      parts.push_back(part(fmt::format("{}.{}", name, i), all, i, count_));
    return parts;
  }

  // Each stream by itself, with its own part of the gains.
  Streams norm_each(const std::string& name, Streams streams) {
    const Weight gains = weights.take_vector(name + ".weight", count_ * hidden_size);
    for (size_t i = 0; i < count_; ++i) {
      auto own = std::make_shared<std::vector<size_t>>(hidden_size);
      std::iota(own->begin(), own->end(), i * hidden_size);
      streams[i] = graph.norm(fmt::format("{}.{}", name, i), streams[i],
                              {gains.select_elements(own), epsilon, norm_offset});
    }
    return streams;
  }

  // The streams' gated mean, and all of them normed.
  std::pair<ValueId, ValueId> mix(const std::string& name, const Streams& streams) {
    const Streams normed = norm_each(name + ".hc_norm", streams);
    const ValueId all = graph.concat(name + ".streams", normed);
    ValueId y = linear(name + ".input_mix_weight_down", all, dimension(config, "hc_lowrank", 320));
    y = graph.unary(name + ".silu", divided(name + ".down", y), {ActivationFn::kSilu});
    const Streams gates =
        split(name + ".gate", linear(name + ".input_mix_weight_up", y, graph.width(all)));
    for (size_t i = 0; i < count_; ++i) {
      const std::string own = fmt::format("{}.gated.{}", name, i);
      const ValueId gated = graph.glu(own, gates[i], normed[i], {ActivationFn::kSigmoid});
      y = i == 0 ? gated : graph.add(own + ".sum", y, gated);
    }
    return {divided(name + ".mean", y), all};
  }

  // A hyper-connection: the block reads a mix of the streams, and adds a share of its result to
  // each.
  void connect(const std::string& name, Streams& streams,
               const std::function<ValueId(ValueId)>& block) {
    const auto [x, all] = mix(name, streams);
    ValueId shares =
        divided(name + ".logits", router_linear(name + ".block_inject_weight", all, count_));
    shares = scale(name + ".shares",
                   graph.unary(name + ".sigmoid", shares, {ActivationFn::kSigmoid}), 2);
    add_to_each(name, streams, weighted(name, shares, block(x)));
  }

  // A stream takes the n-grams' value as far as it agrees with their key.
  void add_ngrams(const std::string& name, Streams& streams) {
    const NgramEmbedding& table =
        ngrams_.emplace_back(config, weights, name + ".ple_embedding", ngrams_.size());
    const size_t first = std::exchange(next_feature_, next_feature_ + table.width());
    const ValueId found = features(name + ".ngrams", first, table.width(), 0);
    const ValueId all_keys = linear(name + ".key_proj", found, count_ * hidden_size);
    const ValueId value = linear(name + ".value_proj", found, hidden_size);
    const ValueId keys =
        graph.concat(name + ".keys", norm_each(name + ".norm_key", split(name + ".key", all_keys)));
    const ValueId queries =
        graph.concat(name + ".queries", norm_each(name + ".norm_query", streams));

    // A matmul with ones sums each stream's products. It has at least two outputs.
    std::vector<Weight> ones;
    ones.reserve(count_);
    for (size_t i = 0; i < count_; ++i)
      ones.push_back(filled(fmt::format("{}.ones.{}", name, i), 2, hidden_size, 1));
    ValueId gates = graph.head_linear(name + ".dots", graph.mul(name + ".products", keys, queries),
                                      {ones, hidden_size, {0, hidden_size}, {0, 0}});
    gates = scale(name + ".scores",
                  graph.slice(name + ".dot", graph.concat(name + ".all", {gates}), {2, 0, 1}),
                  1 / std::sqrt(static_cast<double>(hidden_size)));
    gates = graph.unary(name + ".roots", gates, {ActivationFn::kSignedRoot});
    const Streams values =
        weighted(name, graph.unary(name + ".gates", gates, {ActivationFn::kSigmoid}), value);

    const size_t taps =
        at_most(config, "ple_conv_kernel_size", 4, (DeltaNet::kMaxTaps - 1) / table.longest() + 1);
    const Weight stored =
        weights.take_tensor(name + ".conv1d.weight", {count_ * hidden_size, 1, taps});
    ValueId y = graph.concat(name + ".values", norm_each(name + ".norm_conv", values));
    y = graph.convolution(name + ".conv1d", y, dilated(stored, table.longest()));
    add_to_each(name + ".value", streams, values);
    add_to_each(name + ".conv", streams, split(name + ".convolved", y));
  }

  ValueId divided(const std::string& name, ValueId x) {
    return scale(name, x, 1 / static_cast<double>(count_));
  }

  // x times each column of `shares`.
  Streams weighted(const std::string& name, ValueId shares, ValueId x) {
    Streams each = split(name + ".share", shares);
    for (size_t i = 0; i < count_; ++i)
      each[i] = graph.mul(fmt::format("{}.weighted.{}", name, i), each[i], x);
    return each;
  }

  void add_to_each(const std::string& name, Streams& streams, const Streams& added) {
    for (size_t i = 0; i < count_; ++i)
      streams[i] = residual(fmt::format("{}.{}", name, i), streams[i], added[i]);
  }

  size_t count_;  // Of the streams.
  size_t next_feature_ = 0;
  std::vector<NgramEmbedding> ngrams_;
};

}  // namespace

Model qwen4_exp(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  const size_t hidden_size = dimension(text_config(config), "hidden_size");
  return Qwen4Exp(config, weights, options)
      .build(qwen_vision::build(config, weights, hidden_size,
                                {.deep_stack = false, .start_token = 248'053}));
}

}  // namespace isoline::models
