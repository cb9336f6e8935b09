#include "models/qwen_vision/graph.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "models/blocks/config.h"
#include "models/blocks/network.h"
#include "models/blocks/rotary.h"

namespace isoline::models::qwen_vision {
namespace {

constexpr size_t kChannels = 3;
constexpr float kEpsilon = 1e-6F;

class GraphBuilder {
 public:
  GraphBuilder(JsonFields config, std::string prefix, checkpoint::WeightStore& weights,
               size_t output_size)
      : config_(std::move(config)),
        prefix_(std::move(prefix)),
        network_{weights, kEpsilon, 0, Network::Plain::kUsually},
        graph_(network_.graph),
        depth_(at_most(config_, "depth", 27, kMaxLayers)),
        hidden_(dimension(config_, "hidden_size", 1152)),
        heads_(dimension(config_, "num_heads", 16)),
        merge_(at_most(config_, "spatial_merge_size", 2, 8)),
        output_size_(output_size) {
    if (hidden_ % (4 * heads_) != 0) {
      config_.reject("num_heads", "must divide hidden_size into heads of a multiple of 4");
    }
    if (config_.get("in_channels", kChannels) != kChannels) {
      config_.reject("in_channels", "must be 3");
    }
    if (config_.get("out_hidden_size", output_size) != output_size) {
      config_.reject("out_hidden_size", fmt::format("must be the hidden size, {}", output_size));
    }
    if (config_.get<std::string>("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh") {
      config_.reject("hidden_act", "must be gelu_pytorch_tanh");
    }
    rotary_ = std::make_shared<graph::Rotary>(read_axial_rotary(config_, hidden_ / heads_));
  }

  EncoderGraph build(bool deep_stack) {
    const std::vector<size_t> taps = deep_stack ? deep_blocks() : std::vector<size_t>();
    const Patching patching{at_most(config_, "patch_size", 16, 64), merge_,
                            at_most(config_, "temporal_patch_size", 2, 8)};
    const size_t places = at_most(config_, "num_position_embeddings", 2304, size_t{1} << 16U);
    const Weight positions =
        network_.weights.take_tensor(prefix_ + "pos_embed.weight", {places, hidden_});
    ValueId x = embed(patching.side, patching.frames);
    std::vector<ValueId> outputs;
    for (size_t i = 0; i < depth_; ++i) {
      graph_.set_layer(i);
      x = block(fmt::format("{}blocks.{}.", prefix_, i), x);
      graph_.set_layer(std::nullopt);
      const auto tap = std::ranges::find(taps, i);
      if (tap == taps.end()) continue;
      const auto name = fmt::format("{}deepstack_merger_list.{}.", prefix_, tap - taps.begin());
      outputs.push_back(project(name, norm(name + "norm", join(name, x))));
    }
    const std::string name = prefix_ + "merger.";
    outputs.insert(outputs.begin(), project(name, join(name, norm(name + "norm", x))));
    return {graph_.finish(graph_.concat(prefix_ + "outputs", outputs)), patching, positions};
  }

 private:
  std::vector<size_t> deep_blocks() const {
    const char* key = "deepstack_visual_indexes";
    std::vector<size_t> taps =
        config_.has(key) ? config_.list<size_t>(key) : std::vector<size_t>{8, 16, 24};
    for (const size_t tap : taps) {
      if (taps.size() > depth_ || tap >= depth_ || std::ranges::count(taps, tap) > 1) {
        config_.reject(key, fmt::format("must be distinct blocks, of which there are {}", depth_));
      }
    }
    return taps;
  }

  ValueId embed(size_t side, size_t frames) {
    checkpoint::WeightStore& weights = network_.weights;

    const std::string name = prefix_ + "patch_embed.proj";
    graph::Linear op{
        weights.take_tensor(name + ".weight", {hidden_, kChannels, frames, side, side})};
    op.bias = weights.take_vector(name + ".bias", hidden_);
    const size_t pixels = op.weight.columns();
    const ValueId x = graph_.linear(name, graph_.input(prefix_ + "pixels", {0, pixels}), op);
    return graph_.add(prefix_ + "placed", x,
                      graph_.input(prefix_ + "positions", {pixels, hidden_}));
  }

  ValueId block(const std::string& name, ValueId x) {
    const size_t size = hidden_ / heads_;
    const ValueId qkv = linear(name + "attn.qkv", norm(name + "norm1", x), 3 * hidden_);
    const auto part = [&](const char* which, size_t index) {
      return graph_.slice(name + which, qkv, {3 * hidden_, index * hidden_, hidden_});
    };
    const ValueId q = graph_.rope(name + "attn.q_rope", part("attn.q", 0), {rotary_, size});
    const ValueId k = graph_.rope(name + "attn.k_rope", part("attn.k", 1), {rotary_, size});
    const ValueId mixed = graph_.attention(name + "attn", q, k, part("attn.v", 2),
                                           {.head_size = size, .causal = false});
    x = graph_.add(name + "attn.residual", x, linear(name + "attn.proj", mixed, hidden_));
    const ValueId y = mlp(name + "mlp.", norm(name + "norm2", x), ActivationFn::kGeluByTanh,
                          dimension(config_, "intermediate_size", 4304), hidden_);
    return graph_.add(name + "mlp.residual", x, y);
  }

  ValueId join(const std::string& name, ValueId x) {
    return graph_.patch_merge(name + "join", x, {merge_ * merge_});
  }

  ValueId project(const std::string& name, ValueId x) {
    return mlp(name, x, ActivationFn::kGelu, graph_.width(x), output_size_);
  }

  ValueId mlp(const std::string& name, ValueId x, ActivationFn fn, size_t width, size_t outputs) {
    x = graph_.unary(name + "act_fn", linear(name + "linear_fc1", x, width), {fn});
    return linear(name + "linear_fc2", x, outputs);
  }

  ValueId linear(const std::string& name, ValueId x, size_t outputs) {
    return network_.linear(name, x, outputs, /*bias=*/true);
  }

  ValueId norm(const std::string& name, ValueId x) {
    graph::Norm op{network_.weights.take_vector(name + ".weight", graph_.width(x)), kEpsilon};
    op.kind = graph::Norm::Kind::kLayer;
    op.bias = network_.weights.take_vector(name + ".bias", graph_.width(x));
    return graph_.norm(name, x, std::move(op));
  }

  JsonFields config_;
  std::string prefix_;
  Network network_;
  graph::Builder& graph_;
  size_t depth_;
  size_t hidden_;
  size_t heads_;
  size_t merge_;
  size_t output_size_;
  std::shared_ptr<const graph::Rotary> rotary_;
};

}  // namespace

EncoderGraph build_graph(const JsonFields& config, const std::string& prefix,
                         checkpoint::WeightStore& weights, size_t output_size, bool deep_stack) {
  return GraphBuilder(config, prefix, weights, output_size).build(deep_stack);
}

}  // namespace isoline::models::qwen_vision
