#include <algorithm>

#include "backends/cpu/routed_rows.h"

namespace isoline::backends::cpu {
namespace {

using Batch = RoutedRows::Batch;
using Pick = RoutedRows::Pick;

// The experts' gate and up projections, and their SwiGLU. A task is one panel for one batch.
class DispatchStage final : public Stage {
 public:
  DispatchStage(const graph::Group& group, Resources& resources)
      : resources_(resources),
        routed_(std::span(group.nodes).first(2), resources),
        out_(resources.activations[group.outputs[0]]),
        width_(matrix_of(experts_of(group.nodes[0]->op)[0])->rows()),
        panels_(ceil_div(width_, kPanelWidth)) {}

  void run(const Step& step) override {
    routed_.prepare(step, 1);
    const std::span<const Batch> batches = routed_.batches();
    const size_t tasks = batches.size() * panels_;
    resources_.pool.for_each(tasks, [&](size_t task, size_t thread) {
      const size_t next = (task + 1) % tasks;
      compute(batches[task / panels_], task % panels_,
              routed_.weight(kGate, batches[next / panels_]).panel(next % panels_), thread);
    });
  }

 private:
  static constexpr size_t kGate = 0;
  static constexpr size_t kUp = 1;

  void compute(const Batch& batch, size_t panel, const std::byte* upcoming, size_t thread) const {
    const float* gate =
        routed_.multiply(kGate, batch, panel, routed_.weight(kUp, batch).panel(panel), thread);
    const float* up = routed_.multiply(kUp, batch, panel, upcoming, thread);
    const size_t channel = panel * kPanelWidth;
    for (const Pick pick : routed_.picks(batch)) {
      resources_.kernels.gate(Gate::kSilu, gate, up, std::min(kPanelWidth, width_ - channel),
                              out_.at(pick.row, pick.slot * width_ + channel));
      gate += kPanelWidth;
      up += kPanelWidth;
    }
  }

  Resources& resources_;
  RoutedRows routed_;
  Activation out_;
  size_t width_;
  size_t panels_;
};

// The experts' down projections, added to the residual if there is one. A task is one panel for one
// range of rows. It goes through the experts by number, so a row's sum has one order.
class CombineStage final : public Stage {
 public:
  CombineStage(const graph::Group& group, Resources& resources)
      : resources_(resources),
        routed_(std::span(group.nodes).first(1), resources),
        out_(resources.activations[group.outputs[0]]),
        panels_(ceil_div(out_.value.width, kPanelWidth)) {
    const graph::Node& combine = *group.nodes.front();
    if (group.pattern == graph::Group::Pattern::kCombineAdd) {
      const graph::Node& add = *group.nodes.back();
      residual_ = resources.activations[add.inputs[add.inputs[0] == combine.output ? 1 : 0]];
    }
    totals_at_ = RoutedRows::thread_bytes(1);
    resources.thread_scratch.reserve(totals_at_ + out_.most_rows * kPanelWidth * sizeof(float));
  }

  void run(const Step& step) override {
    const size_t rows = routed_.rows(step);
    // Each further range reads the weights again, so there are only enough to occupy the threads.
    const size_t ranges = std::min(rows, ceil_div(resources_.pool.size(), panels_));
    routed_.prepare(step, ranges);
    resources_.pool.for_each(ranges * panels_, [&](size_t task, size_t thread) {
      const size_t range = task % ranges;
      const size_t first = rows * range / ranges;
      compute(routed_.batches(range), first, rows * (range + 1) / ranges - first, task / ranges,
              thread);
    });
  }

 private:
  void compute(std::span<const Batch> batches, size_t first_row, size_t rows, size_t panel,
               size_t thread) const {
    auto* totals = resources_.thread_scratch.at<float>(thread, totals_at_);
    std::fill_n(totals, rows * kPanelWidth, 0.0F);
    for (size_t i = 0; i < batches.size(); ++i) {
      const std::byte* upcoming = i + 1 < batches.size()
                                      ? routed_.weight(0, batches[i + 1]).panel(panel)
                                      : routed_.weight(0, batches[0]).panel(panel + 1);
      const float* sums = routed_.multiply(0, batches[i], panel, upcoming, thread);
      for (const Pick pick : routed_.picks(batches[i])) {
        float* total = totals + (pick.row - first_row) * kPanelWidth;
        resources_.kernels.add(total, sums, routed_.share(pick), kPanelWidth, as_floats(total));
        sums += kPanelWidth;
      }
    }
    const size_t channel = panel * kPanelWidth;
    Epilogue epilogue{.rows = rows,
                      .sums = totals,
                      .out = out_.at(first_row, channel),
                      .out_stride = out_.stride};
    if (residual_) {
      epilogue.residual = residual_->floats(first_row, channel);
      epilogue.residual_stride = residual_->stride / sizeof(float);
    }
    resources_.kernels.finish(epilogue);
  }

  Resources& resources_;
  RoutedRows routed_;
  Activation out_;
  std::optional<Activation> residual_;
  size_t panels_;
  size_t totals_at_;  // In the thread's scratch.
};

}  // namespace

std::unique_ptr<Stage> make_expert_stage(const graph::Group& group, Resources& resources) {
  if (group.pattern == graph::Group::Pattern::kGatedDispatch) {
    return std::make_unique<DispatchStage>(group, resources);
  }
  return std::make_unique<CombineStage>(group, resources);
}

}  // namespace isoline::backends::cpu
