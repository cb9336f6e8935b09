#include <algorithm>
#include <optional>

#include "backends/cpu/stage.h"

namespace isoline::backends::cpu {
namespace {

// A task's sums, the slice of panel in use and the slice being prefetched all stay in L2.
constexpr size_t kMaxTaskRows = 132;
constexpr size_t kMaxSliceDepth = 1024;

struct Projection {
  Panels weight;
  std::vector<float> bias;  // Empty, or padded to whole panels.

  const float* bias_of(size_t panel) const {
    return bias.empty() ? nullptr : &bias[panel * kPanelWidth];
  }
};

// out = silu(gate(x)) * projection(x) + residual, where the gate and the residual are optional.
struct Output {
  Projection projection;
  std::optional<Projection> gate;
  std::optional<Activation> residual;
  Activation out;
};

// Computes one or more outputs from one input. A task is one panel for one block of rows.
class LinearStage final : public Stage {
 public:
  LinearStage(const Activation& x, std::vector<Output> outputs, Resources& resources)
      : x_(x), outputs_(std::move(outputs)), resources_(resources) {
    for (const Output& output : outputs_) {
      for (size_t i = 0; i < output.projection.weight.count(); ++i) {
        columns_.push_back({&output, i});
      }
    }
    ScratchLayout layout;
    sums_ = layout.add<float>(kMaxTaskRows * kPanelWidth);
    gate_sums_ = layout.add<float>(kMaxTaskRows * kPanelWidth);
    resources.thread_scratch.reserve(layout.bytes());
  }

  void run(const Step& step) override {
    const size_t rows = x_.rows(step);
    const size_t blocks = ceil_div(rows, kMaxTaskRows);
    resources_.pool.for_each(blocks * columns_.size(), [&](size_t task, size_t thread) {
      const size_t block = task / columns_.size();
      const size_t first = rows * block / blocks;
      compute(task % columns_.size(), {first, rows * (block + 1) / blocks - first}, thread);
    });
  }

 private:
  struct Column {
    const Output* output;
    size_t panel;

    const std::byte* first_read() const {
      return (output->gate ? *output->gate : output->projection).weight.panel(panel);
    }
  };

  struct RowRange {
    size_t first;
    size_t count;
  };

  void compute(size_t column, RowRange rows, size_t thread) const {
    const Output& output = *columns_[column].output;
    const size_t panel = columns_[column].panel;
    const size_t channel = panel * kPanelWidth;
    auto* sums = resources_.thread_scratch.at<float>(thread, sums_);
    Epilogue epilogue{.rows = rows.count,
                      .sums = sums,
                      .bias = output.projection.bias_of(panel),
                      .out = output.out.at(rows.first, channel),
                      .out_stride = output.out.stride};
    if (output.gate) {
      auto* gate = resources_.thread_scratch.at<float>(thread, gate_sums_);
      multiply(output.gate->weight, panel, rows, gate, output.projection.weight.panel(panel));
      epilogue.gate = gate;
      epilogue.gate_bias = output.gate->bias_of(panel);
    }
    if (output.residual) {
      epilogue.residual = output.residual->floats(rows.first, channel);
      epilogue.residual_stride = output.residual->stride / sizeof(float);
    }
    multiply(output.projection.weight, panel, rows, sums,
             columns_[(column + 1) % columns_.size()].first_read());
    resources_.kernels.finish(epilogue);
  }

  // Slicing the depth leaves each chain of sums, and so its bits, as it is.
  void multiply(const Panels& weight, size_t panel, RowRange rows, float* sums,
                const std::byte* upcoming) const {
    const size_t depth = weight.padded_depth();
    const size_t slice = round_up(ceil_div(depth, ceil_div(depth, kMaxSliceDepth)), 2);
    for (size_t k = 0; k < depth; k += slice) {
      const std::byte* start = weight.panel(panel) + weight.bytes_for(k);
      resources_.kernels.multiply({
          .x = x_.at(rows.first, k).data,
          .x_stride = x_.stride,
          .x_encoding = x_.encoding,
          .rows = rows.count,
          .panel = start,
          .panel_type = weight.dtype,
          .depth = std::min(slice, depth - k),
          .sums = sums,
          .sums_stride = kPanelWidth,
          .accumulate = k != 0,
          .upcoming = k + slice < depth ? start + weight.bytes_for(slice) : upcoming,
      });
    }
  }

  Activation x_;
  std::vector<Output> outputs_;
  Resources& resources_;
  std::vector<Column> columns_;
  size_t sums_ = 0;  // Offsets in the thread's scratch.
  size_t gate_sums_ = 0;
};

Projection projection_of(const graph::Node& node, const PackedWeights& weights) {
  const auto& op = std::get<graph::Linear>(node.op);
  Projection projection{weights[op.weight]};
  if (op.bias) {
    projection.bias = op.bias->read_all();
    projection.bias.resize(projection.weight.count() * kPanelWidth);
  }
  return projection;
}

}  // namespace

std::unique_ptr<Stage> make_linear_stage(const graph::Group& group, Resources& resources) {
  const auto projection = [&](size_t i) {
    return projection_of(*group.nodes[i], resources.weights);
  };
  const Activations& activations = resources.activations;
  const graph::Node& first = *group.nodes.front();
  const graph::Node& last = *group.nodes.back();

  std::vector<Output> outputs;
  if (group.pattern == graph::Group::Pattern::kGatedLinears) {
    outputs.push_back(
        {.projection = projection(1), .gate = projection(0), .out = activations[last.output]});
  } else if (group.pattern == graph::Group::Pattern::kLinearAdd) {
    const graph::ValueId residual = last.inputs[last.inputs[0] == first.output ? 1 : 0];
    outputs.push_back({.projection = projection(0),
                       .residual = activations[residual],
                       .out = activations[last.output]});
  } else {
    for (size_t i = 0; i < group.nodes.size(); ++i) {
      outputs.push_back({.projection = projection(i), .out = activations[group.nodes[i]->output]});
    }
  }
  return std::make_unique<LinearStage>(activations[first.inputs[0]], std::move(outputs), resources);
}

}  // namespace isoline::backends::cpu
