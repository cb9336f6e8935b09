#include "backends/cpu/fused_op.h"

namespace isoline::backends::cpu {
namespace {

// A task is one head for one block of rows.
class HeadLinearOp final : public FusedOp {
 public:
  HeadLinearOp(const graph::Node& node, Resources& resources)
      : resources_(resources),
        op_(std::get<graph::HeadLinear>(node.op)),
        x_(resources.activations[node.inputs[0]]),
        out_(resources.activations[node.output]) {
    for (const graph::Weight& weight : op_.matrices)
      matrices_.push_back(&resources.weights[weight]);
    resources.thread_scratch.reserve(kTaskRows * kPanelWidth * sizeof(float));
  }

  void run(const Step& step) override {
    const Range rows{0, x_.rows(step)};
    const size_t blocks = ceil_div(rows.count, kTaskRows);
    resources_.pool.for_each(matrices_.size() * blocks, [&](size_t task, size_t thread) {
      compute(task / blocks, rows.part(task % blocks, blocks), thread);
    });
  }

 private:
  static constexpr size_t kTaskRows = 96;

  void compute(size_t head, Range rows, size_t thread) const {
    const Kernels& kernels = resources_.kernels;
    const size_t input = head * op_.head_size;
    const size_t output = head * op_.output_size();
    for (size_t row = rows.first; row < rows.end() && op_.copied.count > 0; ++row) {
      kernels.encode(x_.floats(row, input + op_.copied.first), op_.copied.count, 1,
                     out_.at(row, output));
    }

    Activation x = x_;
    x.data = x_.at(0, input + op_.multiplied.first).data;
    auto* sums = resources_.thread_scratch.at<float>(thread, 0);
    const PackedMatrix& matrix = *matrices_[head];
    for (size_t panel = 0; panel < matrix.panels(); ++panel) {
      matrix.multiply({.kernels = kernels,
                       .x = x,
                       .first_row = rows.first,
                       .rows = rows.count,
                       .panel = panel,
                       .sums = sums,
                       .prefetch_next = matrix.panel(panel + 1)});
      const size_t column = op_.copied.count + panel * kPanelWidth;
      for (size_t i = 0; i < rows.count; ++i) {
        kernels.encode(sums + i * kPanelWidth, std::min(kPanelWidth, op_.output_size() - column), 1,
                       out_.at(rows.first + i, output + column));
      }
    }
  }

  Resources& resources_;
  const graph::HeadLinear& op_;
  Activation x_;
  Activation out_;
  std::vector<const PackedMatrix*> matrices_;
};

}  // namespace

std::unique_ptr<FusedOp> make_head_linear_op(const graph::Node& node, Resources& resources) {
  return std::make_unique<HeadLinearOp>(node, resources);
}

}  // namespace isoline::backends::cpu
