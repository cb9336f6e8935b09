// Gemma 4's encoders. An image keeps its proportions, and gets a set number of tokens at most.

#include <fmt/core.h>

#include "base/error.h"
#include "models/blocks/config.h"
#include "models/blocks/rotary.h"
#include "models/vision/encoders.h"
#include "models/vision/image_processor.h"
#include "models/vision/pooling.h"

namespace isoline::models::vision {
namespace {

constexpr std::array<size_t, 5> kSoftTokens{70, 140, 280, 560, 1120};

size_t read_soft_tokens(const JsonFields& settings) {
  const auto tokens = settings.get<size_t>("max_soft_tokens", 280);
  if (std::ranges::count(kSoftTokens, tokens) == 0)
    settings.reject("max_soft_tokens", "must be 70, 140, 280, 560 or 1120");
  return tokens;
}

// The largest grid of at most so many tokens that has about the image's proportions.
media::Size fit_grid(media::Size stored, size_t tokens, size_t token_side) {
  const auto number = [](size_t value) { return static_cast<double>(value); };
  const double factor = std::sqrt(number(tokens * token_side * token_side) / number(stored.area()));
  const auto scaled = [&](size_t side) {
    return static_cast<size_t>(factor * number(side) / number(token_side));
  };
  if (scaled(stored.height) == 0) return {std::min(stored.width / stored.height, tokens), 1};
  if (scaled(stored.width) == 0) return {1, std::min(stored.height / stored.width, tokens)};
  return {scaled(stored.width), scaled(stored.height)};
}

// A patch's features are its pixels, and then the sum of its column's and its row's embeddings.
class Gemma4Base : public Encoder {
 public:
  explicit Gemma4Base(const JsonFields& whole)
      : config(whole.require<JsonFields>("vision_config")),
        patch_size(at_most(config, "patch_size", 16, 64)),
        merge(at_most(config, "pooling_kernel_size", 3, 8)) {
    delimiters = {whole.get("boi_token_id", 255'999), whole.get("eoi_token_id", 258'882)};
    placeholders = {whole.get("image_token_id", 258'880)};
    const JsonFields text = text_config(whole);
    filler = text.get("pad_token_id", 0);
    if (*filler < 0 || std::cmp_greater_equal(*filler, dimension(text, "vocab_size", 262'144)))
      text.reject("pad_token_id", "is not in the vocabulary");
  }

  std::shared_ptr<const media::Processor> make_processor(const Files& files) const override {
    const size_t side = patch_size * merge;
    const auto plan = [side, patch = patch_size, longest = places * input_side / side](
                          const JsonFields& settings, media::Size stored, bool is_low_detail) {
      for (const auto& [key, own] :
           {std::pair("patch_size", patch), {"pooling_kernel_size", side / patch}}) {
        if (settings.get(key, own) != own)
          settings.reject(key, fmt::format("must be {}, as in config.json", own));
      }
      const media::Size grid =
          fit_grid(stored, is_low_detail ? kSoftTokens[0] : read_soft_tokens(settings), side);
      if (std::max(grid.width, grid.height) > longest)
        reject("it would be {} by {} tokens, and the model has positions for {}", grid.width,
               grid.height, longest);
      return ImageProcessor::Plan{{{grid.width * side, grid.height * side}}};
    };
    return std::make_shared<ImageProcessor>(
        files,
        ImageProcessor::Rules{
            .defaults =
                R"({"resample": 3, "do_normalize": false, "image_mean": 0, "image_std": 1})",
            .kwargs = {"max_soft_tokens"},
            .how_to_shrink =
                "lower max_soft_tokens; the value in --mm-processor-kwargs is also the limit",
            .token_side = side,
            .max_tokens = read_soft_tokens,
            .plan = plan});
  }

  PatchReader load_patch_reader() const override {
    return [this, table = host_weights[0].read_all()](const media::EncoderInput& input, size_t row,
                                                      size_t column, std::span<float> out) {
      auto next = out.begin();
      for (size_t y = row * input_side; y < (row + 1) * input_side; ++y) {
        for (size_t x = column * input_side; x < (column + 1) * input_side; ++x) {
          for (size_t channel = 0; channel < 3; ++channel)
            *next++ = centred(input.value(0, x, y, channel));
        }
      }
      const size_t width = table.size() / (2 * places);
      const float* by_column = &table[table_row(0, column) * width];
      std::transform(by_column, by_column + width, &table[table_row(1, row) * width], next,
                     std::plus());
    };
  }

  Surround in_prompt(const media::MultiModalItem& /*item*/, size_t /*input*/,
                     Spellings names) const override {
    return {names[0], names[1]};
  }

 protected:
  virtual float centred(float value) const = 0;
  virtual size_t table_row(size_t axis, size_t place) const = 0;

  void finish(Network& net, ValueId x, size_t output_size) {
    net.epsilon = static_cast<float>(positive(config, "rms_norm_eps", 1e-6));
    x = net.normalize("model.embed_vision.unit", x);
    graph = net.graph.finish(net.linear("model.embed_vision.embedding_projection", x, output_size));
  }

  const JsonFields config;
  const size_t patch_size;
  const size_t merge;
  size_t input_side = 0;  // In pixels, of what the graph takes as one patch.
  size_t places = 0;      // In the table of positions, along each axis.
};

class Gemma4Tower final : public Gemma4Base {
 public:
  Gemma4Tower(const JsonFields& whole, checkpoint::WeightStore& weights, size_t output_size)
      : Gemma4Base(whole),
        hidden_(dimension(config, "hidden_size", 768)),
        head_size_(at_most(config, "head_dim", 64, 1024)),
        is_clipped_(config.get("use_clipped_linears", false)) {
    require_false(config, "attention_bias");
    if (head_size_ % 4 != 0) config.reject("head_dim", "must be a multiple of 4");
    // The first half of a head turns by the column, and the second by the row.
    rotary_ = std::make_shared<graph::Rotary>(read_axial_rotary(config, head_size_, 100));
    std::ranges::reverse(rotary_->axes);
    rotary_->short_distance = head_size_ / 4;

    Network net{weights, static_cast<float>(positive(config, "rms_norm_eps", 1e-6)), 0,
                Network::Plain::kUsually,
                read_activation(config, "hidden_activation", "gelu_pytorch_tanh")};
    const std::string prefix = "model.vision_tower.";
    ValueId x = embed(net, prefix + "patch_embedder.");
    for (size_t i = 0; i < at_most(config, "num_hidden_layers", 16, kMaxLayers); ++i) {
      net.graph.set_layer(i);
      const std::string layer = fmt::format("{}encoder.layers.{}.", prefix, i);
      ValueId y = attend(net, layer + "self_attn", net.norm(layer + "input_layernorm", x));
      x = net.residual(layer + "self_attn", x, net.norm(layer + "post_attention_layernorm", y));
      y = mlp(net, layer + "mlp", net.norm(layer + "pre_feedforward_layernorm", x));
      x = net.residual(layer + "mlp", x, net.norm(layer + "post_feedforward_layernorm", y));
    }
    net.graph.set_layer(std::nullopt);
    // Standardizing is affine, so it may come before the mean.
    x = net.scale(prefix + "pooler.scaled", x, std::sqrt(static_cast<double>(hidden_)));
    if (config.get("standardize", false)) {
      const ValueId bias =
          net.scale(prefix + "std_offset", net.constant(prefix + "std_bias", hidden_), -1);
      x = net.graph.add(prefix + "centred", x, bias);
      x = net.graph.mul(prefix + "standardized", net.constant(prefix + "std_scale", hidden_), x);
    }
    finish(net, average_pool(net, prefix + "pooler", x, merge), output_size);
  }

 private:
  float centred(float value) const override { return 2 * (value - 0.5F); }
  size_t table_row(size_t axis, size_t place) const override { return axis * places + place; }

  ValueId embed(Network& net, const std::string& name) {
    input_side = patch_size;
    places = at_most(config, "position_embedding_size", 10'240, size_t{1} << 16U);
    host_weights = {
        net.weights.take_tensor(name + "position_embedding_table", {2, places, hidden_})};
    const size_t pixels = 3 * patch_size * patch_size;
    const ValueId x =
        net.linear(name + "input_proj", net.graph.input(name + "pixels", {0, pixels}), hidden_);
    return net.graph.add(name + "placed", x,
                         net.graph.input(name + "positions", {pixels, hidden_}));
  }

  ValueId attend(Network& net, const std::string& name, ValueId x) const {
    const size_t heads = at_most(config, "num_attention_heads", 12, 1024);
    const size_t kv_heads = at_most(config, "num_key_value_heads", 12, heads);
    ValueId q = linear(net, name + ".q_proj", x, heads * head_size_);
    ValueId k = linear(net, name + ".k_proj", x, kv_heads * head_size_);
    ValueId v = linear(net, name + ".v_proj", x, kv_heads * head_size_);
    q = net.graph.rope(name + ".q_rope", net.norm(name + ".q_norm", q, head_size_),
                       {rotary_, head_size_});
    k = net.graph.rope(name + ".k_rope", net.norm(name + ".k_norm", k, head_size_),
                       {rotary_, head_size_});
    v = net.normalize(name + ".v_unit", v, head_size_);
    x = net.graph.attention(name, q, k, v, {.head_size = head_size_, .causal = false, .scale = 1});
    return linear(net, name + ".o_proj", x, hidden_);
  }

  ValueId mlp(Network& net, const std::string& name, ValueId x) const {
    const size_t width = dimension(config, "intermediate_size", 3072);
    const ValueId gate = linear(net, name + ".gate_proj", x, width);
    const ValueId up = linear(net, name + ".up_proj", x, width);
    return linear(net, name + ".down_proj",
                  net.graph.glu(name + ".gate_up", gate, up, {net.activation}), hidden_);
  }

  ValueId linear(Network& net, const std::string& name, ValueId x, size_t outputs) const {
    const auto clip = [&](const std::string& side, ValueId value) {
      if (!is_clipped_) return value;
      Weight low = net.weights.take_tensor(side + "_min", {});
      Weight high = net.weights.take_tensor(side + "_max", {});
      return net.graph.clamp(side, value, {std::move(low), std::move(high)});
    };
    return clip(name + ".output", net.linear(name + ".linear", clip(name + ".input", x), outputs));
  }

  size_t hidden_;
  size_t head_size_;
  bool is_clipped_;
  std::shared_ptr<graph::Rotary> rotary_;
};

// Each token is one large patch, which meets no other before the language model.
class Gemma4PatchEmbedder final : public Gemma4Base {
 public:
  Gemma4PatchEmbedder(const JsonFields& whole, checkpoint::WeightStore& weights, size_t output_size)
      : Gemma4Base(whole) {
    const size_t hidden = dimension(config, "mm_embed_dim", 3840);
    if (dimension(config, "output_proj_dims", 3840) != hidden)
      config.reject("output_proj_dims", "must equal mm_embed_dim");
    input_side = patch_size * merge;
    places = at_most(config, "mm_posemb_size", 1120, size_t{1} << 16U);
    const std::string name = "model.vision_embedder.";
    host_weights = {weights.take_tensor(name + "pos_embedding", {places, 2, hidden})};

    Network net{.weights = weights,
                .epsilon = 1e-5F,
                .plain = Network::Plain::kUsually,
                .norm_kind = graph::Norm::Kind::kLayer,
                .norm_bias = true};
    const size_t pixels = 3 * input_side * input_side;
    ValueId x = net.norm(name + "patch_ln1", net.graph.input(name + "pixels", {0, pixels}));
    x = net.norm(name + "patch_ln2", net.linear(name + "patch_dense", x, hidden, /*bias=*/true));
    x = net.graph.add(name + "placed", x, net.graph.input(name + "positions", {pixels, hidden}));
    finish(net, net.graph.patch_merge(name + "tokens", net.norm(name + "pos_norm", x), {1}),
           output_size);
  }

 private:
  float centred(float value) const override { return value; }
  size_t table_row(size_t axis, size_t place) const override { return 2 * place + axis; }
};

}  // namespace

std::shared_ptr<const Encoder> gemma4_encoder(const JsonFields& config,
                                              checkpoint::WeightStore& weights,
                                              size_t output_size) {
  return std::make_shared<Gemma4Tower>(config, weights, output_size);
}

std::shared_ptr<const Encoder> gemma4_patch_embedder(const JsonFields& config,
                                                     checkpoint::WeightStore& weights,
                                                     size_t output_size) {
  return std::make_shared<Gemma4PatchEmbedder>(config, weights, output_size);
}

}  // namespace isoline::models::vision
