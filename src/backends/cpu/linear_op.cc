#include <algorithm>
#include <optional>

#include "backends/cpu/fused_op.h"
#include "backends/cpu/lora_shrink.h"
#include "backends/cpu/quantized_activations.h"
#include "backends/cpu/task_sizes.h"

namespace isoline::backends::cpu {
namespace {

struct Projection {
  const PackedMatrix* weight;
  graph::ValueId node;
  std::vector<float> bias;  // Empty, or padded to whole panels.
  size_t rounded = 0;       // Where its inputs are in the shared scratch, if it has an input form.
};

// One result of the group; see Epilogue.
struct Output {
  Projection projection;
  std::optional<Projection> gate;
  std::optional<Activation> residual;
  Activation out;
  ActivationFn activation_fn = ActivationFn::kIdentity;
};

// Computes one or more outputs from one input. A task is one panel for one block of rows, or
// a few panels if there are so few rows that memory sets the pace.
class LinearOp final : public FusedOp {
 public:
  LinearOp(const Activation& x, graph::ValueId group, std::vector<Output> outputs,
           Resources& resources)
      : x_(x),
        rounded_(x, resources),
        reduced_(x, group, resources),
        outputs_(std::move(outputs)),
        resources_(resources) {
    const auto ask_for_inputs = [&](Projection& projection) {
      const InputForm* form = projection.weight->input_form();
      if (form != nullptr) projection.rounded = rounded_.add(*form);
      wide_rows_ = std::max(wide_rows_, projection.weight->multi_stream_rows(resources.kernels));
    };
    for (Output& output : outputs_) {
      ask_for_inputs(output.projection);
      if (output.gate) ask_for_inputs(*output.gate);
    }
    narrow_ = columns_of(1);
    wide_ = columns_of(panels_per_task(narrow_.size(), resources.pool.size()));
    ScratchLayout layout;
    at_ = {.sums = layout.add<float>(kMaxTaskRows * kPanelWidth),
           .gate = layout.add<float>(kMaxTaskRows * kPanelWidth),
           .spare = layout.add<float>(kMaxResidualTerms * kMaxTaskRows * kPanelWidth)};
    resources.thread_scratch.reserve(layout.bytes());
  }

  void run(const Step& step) override {
    const size_t rows = x_.rows(step);
    rounded_.prepare(rows);
    reduced_.prepare();
    const std::vector<Column>& columns = rows <= wide_rows_ ? wide_ : narrow_;
    const size_t blocks = row_blocks(rows, columns.size(), resources_.pool.size());
    resources_.pool.for_each(blocks * columns.size(), [&](size_t task, size_t thread) {
      const Range block = Range{0, rows}.part(task / columns.size(), blocks);
      compute(columns[task % columns.size()], columns[(task + 1) % columns.size()].first_read(),
              {block.first, block.count, rows}, thread);
    });
  }

 private:
  // Consecutive panels of one output.
  struct Column {
    const Output* output;
    size_t panel;
    size_t panels;

    const std::byte* first_read() const {
      return (output->gate ? *output->gate : output->projection).weight->panel(panel);
    }
  };

  struct RowRange {
    size_t first;
    size_t count;
    size_t all;
  };

  std::vector<Column> columns_of(size_t width) const {
    std::vector<Column> columns;
    for (const Output& output : outputs_) {
      const size_t panels = output.projection.weight->panels();
      for (size_t i = 0; i < panels; i += width) {
        columns.push_back({&output, i, std::min(width, panels - i)});
      }
    }
    return columns;
  }

  PanelTask task_for(const Projection& projection, size_t panel, RowRange rows, float* sums,
                     size_t thread) const {
    return {.kernels = resources_.kernels,
            .x = x_,
            .rounded = resources_.shared_scratch.at<std::byte>(0, projection.rounded),
            .all_rows = rows.all,
            .first_row = rows.first,
            .rows = rows.count,
            .panel = panel,
            .sums = sums,
            .spare = resources_.thread_scratch.at<float>(thread, at_.spare)};
  }

  // Without its sums and biases.
  static Epilogue epilogue_for(const Output& output, size_t panel, RowRange rows) {
    Epilogue epilogue{.rows = rows.count,
                      .out = output.out.at(rows.first, panel * kPanelWidth),
                      .out_stride = output.out.stride,
                      .activation_fn = output.activation_fn};
    if (output.residual) {
      epilogue.residual = output.residual->floats(rows.first, panel * kPanelWidth);
      epilogue.residual_stride = output.residual->stride / sizeof(float);
    }
    return epilogue;
  }

  // The base weights are read once for all rows, whatever their adapters.
  void compute(const Column& column, const std::byte* next, RowRange rows, size_t thread) const {
    const Output& output = *column.output;
    const auto multiply = [&](const Projection& projection, size_t at,
                              const std::byte* prefetch_next, const Epilogue* epilogue) {
      PanelTask task = task_for(projection, column.panel, rows,
                                resources_.thread_scratch.at<float>(thread, at), thread);
      task.prefetch_next = prefetch_next;
      task.epilogue = epilogue;
      projection.weight->multiply_panels(task, column.panels);
    };
    if (output.gate) {
      multiply(*output.gate, at_.gate, output.projection.weight->panel(column.panel), nullptr);
    }
    const Epilogue epilogue = epilogue_for(output, column.panel, rows);
    multiply(output.projection, at_.sums, next, &epilogue);

    const std::vector<AdaptedRows::Stretch>& stretches =
        resources_.adapted.stretches(x_.value.axis);
    for (size_t i = 0; i < column.panels; ++i) {
      const size_t panel = column.panel + i;
      if (stretches.empty()) finish(output, panel, rows, i * rows.count, nullptr, thread);
      for (const AdaptedRows::Stretch& stretch : stretches) {
        const size_t first = std::max(stretch.first, rows.first);
        const size_t end = std::min(stretch.first + stretch.count, rows.first + rows.count);
        if (first >= end) continue;
        finish(output, panel, {first, end - first, rows.all}, i * rows.count + first - rows.first,
               stretch.adapter, thread);
      }
    }
  }

  // For rows with one adapter, whose sums begin `skipped` rows into the task's.
  void finish(const Output& output, size_t panel, RowRange rows, size_t skipped,
              const PackedAdapter* adapter, size_t thread) const {
    const size_t channel = panel * kPanelWidth;
    const auto adapted = [&](const Projection& projection, size_t at) {
      float* sums = resources_.thread_scratch.at<float>(thread, at) + skipped * kPanelWidth;
      const std::vector<float>* bias = &projection.bias;
      if (const PackedDelta* delta =
              adapter != nullptr ? adapter->delta(projection.node) : nullptr) {
        PanelTask task = task_for(projection, panel, rows, sums, thread);
        if (delta->weight != nullptr) {
          task.prefetch_next = delta->weight->panel(panel + 1);
          delta->weight->multiply(task);
        }
        resources_.adapted.expand(*delta, task);
        if (!delta->bias.empty()) bias = &delta->bias;
      }
      return std::pair(sums, bias->empty() ? nullptr : &(*bias)[channel]);
    };

    Epilogue epilogue = epilogue_for(output, panel, rows);
    std::tie(epilogue.sums, epilogue.bias) = adapted(output.projection, at_.sums);
    if (output.gate) std::tie(epilogue.gate, epilogue.gate_bias) = adapted(*output.gate, at_.gate);
    resources_.kernels.finish(epilogue);
  }

  Activation x_;
  QuantizedActivations rounded_;
  LoraShrink reduced_;
  std::vector<Output> outputs_;
  Resources& resources_;
  std::vector<Column> narrow_;
  std::vector<Column> wide_;
  size_t wide_rows_ = 0;  // The most that take those.
  struct {
    size_t sums, gate, spare;
  } at_{};  // Offsets in the thread's scratch.
};

Projection projection_of(const graph::Node& node, const PackedWeights& weights) {
  const auto& op = std::get<graph::Linear>(node.op);
  Projection projection{&weights[op.weight], node.output};
  if (op.bias) {
    projection.bias = op.bias->read_all();
    projection.bias.resize(projection.weight->panels() * kPanelWidth);
  }
  return projection;
}

}  // namespace

std::unique_ptr<FusedOp> make_linear_op(const graph::Group& group, Resources& resources) {
  const auto projection = [&](size_t i) {
    return projection_of(*group.nodes[i], resources.weights);
  };
  const Activations& activations = resources.activations;
  const graph::Node& first = *group.nodes.front();
  const graph::Node& last = *group.nodes.back();

  std::vector<Output> outputs;
  if (group.pattern == graph::Group::Pattern::kGatedLinears) {
    outputs.push_back({.projection = projection(1),
                       .gate = projection(0),
                       .out = activations[last.output],
                       .activation_fn = std::get<graph::Glu>(last.op).fn});
  } else if (const auto* unary = last.as<graph::Unary>()) {
    outputs.push_back(
        {.projection = projection(0), .out = activations[last.output], .activation_fn = unary->fn});
  } else if (group.pattern == graph::Group::Pattern::kLinearAdd) {
    outputs.push_back({.projection = projection(0),
                       .residual = activations[group.residual()],
                       .out = activations[last.output]});
  } else {
    for (size_t i = 0; i < group.nodes.size(); ++i) {
      outputs.push_back({.projection = projection(i), .out = activations[group.nodes[i]->output]});
    }
  }
  return std::make_unique<LinearOp>(activations[first.inputs[0]], first.output, std::move(outputs),
                                    resources);
}

}  // namespace isoline::backends::cpu
