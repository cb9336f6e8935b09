#include <algorithm>

#include "backends/cpu/routed_rows.h"

namespace isoline::backends::cpu {
namespace {

using Batch = RoutedRows::Batch;
using Pick = RoutedRows::Pick;

// Some panels, cut into columns of `width`.
struct PanelColumns {
  size_t panels;
  size_t width;

  size_t count() const { return ceil_div(panels, width); }
  Range at(size_t column) const {
    return {column * width, std::min(width, panels - column * width)};
  }
};

// The experts' gate and up projections and their GLU, or one projection alone. A task is one column
// for one batch.
class DispatchOp final : public FusedOp {
 public:
  DispatchOp(const graph::Group& group, Resources& resources)
      : resources_(resources),
        glu_(group.nodes.back()->as<graph::Glu>()),
        routed_(std::span(group.nodes).first(glu_ != nullptr ? 2 : 1), resources),
        out_(resources.activations[group.outputs[0]]),
        width_(matrix_of(experts_of(group.nodes[0]->op)[0])->rows()),
        panels_(ceil_div(width_, kPanelWidth)) {}

  void run(const Step& step) override {
    routed_.prepare(step, 1);
    const std::span<const Batch> batches = routed_.batches();
    const PanelColumns columns{panels_, routed_.task_width(batches.size() * panels_)};
    const size_t count = columns.count();
    const size_t tasks = batches.size() * count;
    resources_.pool.for_each(tasks, [&](size_t task, size_t thread) {
      const size_t next = (task + 1) % tasks;
      const PackedMatrix& next_gate = routed_.weight(kGate, batches[next / count]);
      compute(batches[task / count], columns.at(task % count),
              next_gate.panel(columns.at(next % count).first), thread);
    });
  }

 private:
  static constexpr size_t kGate = 0;
  static constexpr size_t kUp = 1;

  void compute(const Batch& batch, Range panels, const std::byte* prefetch_next,
               size_t thread) const {
    const std::byte* after_gate =
        glu_ != nullptr ? routed_.weight(kUp, batch).panel(panels.first) : prefetch_next;
    const float* gate = routed_.multiply(kGate, batch, panels, after_gate, thread);
    const float* up =
        glu_ != nullptr ? routed_.multiply(kUp, batch, panels, prefetch_next, thread) : nullptr;
    const ActivationFn fn = glu_ != nullptr ? glu_->fn : ActivationFn::kIdentity;
    for (size_t panel = panels.first; panel < panels.end(); ++panel) {
      const size_t channel = panel * kPanelWidth;
      for (const Pick pick : routed_.picks(batch)) {
        resources_.kernels.glu(fn, INFINITY, -0.0F, gate, up,
                               std::min(kPanelWidth, width_ - channel),
                               out_.at(pick.row, pick.slot * width_ + channel));
        gate += kPanelWidth;
        if (up != nullptr) up += kPanelWidth;
      }
    }
  }

  Resources& resources_;
  const graph::Glu* glu_;
  RoutedRows routed_;
  Activation out_;
  size_t width_;
  size_t panels_;
};

// The experts' down projections, added to the residual if there is one. A task is one column for
// one range of rows. It goes through the experts by number, so a row's sum has one order.
class CombineOp final : public FusedOp {
 public:
  CombineOp(const graph::Group& group, Resources& resources)
      : resources_(resources),
        routed_(std::span(group.nodes).first(1), resources),
        out_(resources.activations[group.outputs[0]]),
        panels_(ceil_div(out_.value.width, kPanelWidth)) {
    if (group.pattern == graph::Group::Pattern::kCombineAdd)
      residual_ = resources.activations[group.residual()];
    totals_at_ = RoutedRows::thread_bytes(1);
    resources.thread_scratch.reserve(totals_at_ +
                                     kMaxStreams * out_.most_rows * kPanelWidth * sizeof(float));
  }

  void run(const Step& step) override {
    const size_t rows = routed_.rows(step);
    // Each further range reads the weights again, so there are only enough to occupy the threads.
    const size_t ranges = std::min(rows, ceil_div(resources_.pool.size(), panels_));
    routed_.prepare(step, ranges);
    const PanelColumns columns{panels_, routed_.task_width(panels_)};
    resources_.pool.for_each(ranges * columns.count(), [&](size_t task, size_t thread) {
      const size_t range = task % ranges;
      compute(routed_.batches(range), Range{0, rows}.part(range, ranges), columns.at(task / ranges),
              thread);
    });
  }

 private:
  void compute(std::span<const Batch> batches, Range rows, Range panels, size_t thread) const {
    auto* totals = resources_.thread_scratch.at<float>(thread, totals_at_);
    const size_t panel_sums = rows.count * kPanelWidth;
    std::fill_n(totals, panels.count * panel_sums, 0.0F);
    for (size_t i = 0; i < batches.size(); ++i) {
      const std::byte* prefetch_next = i + 1 < batches.size()
                                           ? routed_.weight(0, batches[i + 1]).panel(panels.first)
                                           : routed_.weight(0, batches[0]).panel(panels.end());
      const float* sums = routed_.multiply(0, batches[i], panels, prefetch_next, thread);
      for (size_t panel = 0; panel < panels.count; ++panel) {
        for (const Pick pick : routed_.picks(batches[i])) {
          float* total = totals + panel * panel_sums + (pick.row - rows.first) * kPanelWidth;
          resources_.kernels.add(total, sums, routed_.share(pick), kPanelWidth, as_floats(total));
          sums += kPanelWidth;
        }
      }
    }
    for (size_t i = 0; i < panels.count; ++i)
      finish(totals + i * panel_sums, rows, panels.first + i);
  }

  void finish(const float* totals, Range rows, size_t panel) const {
    const size_t channel = panel * kPanelWidth;
    Epilogue epilogue{.rows = rows.count,
                      .sums = totals,
                      .out = out_.at(rows.first, channel),
                      .out_stride = out_.stride};
    if (residual_) {
      epilogue.residual = residual_->floats(rows.first, channel);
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

std::unique_ptr<FusedOp> make_moe_op(const graph::Group& group, Resources& resources) {
  if (group.nodes[0]->as<graph::Dispatch>() != nullptr) {
    return std::make_unique<DispatchOp>(group, resources);
  }
  return std::make_unique<CombineOp>(group, resources);
}

}  // namespace isoline::backends::cpu
