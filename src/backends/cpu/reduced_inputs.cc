#include "backends/cpu/reduced_inputs.h"

namespace isoline::backends::cpu {
namespace {

// Few, since a stretch has only a panel or two to share between the threads.
constexpr size_t kRowsReducedAtOnce = 48;

}  // namespace

ReducedInputs::ReducedInputs(const Activation& x, graph::ValueId group, Resources& resources)
    : x_(x), group_(group), resources_(resources) {
  resources.thread_scratch.reserve(kRowsReducedAtOnce * kPanelWidth * sizeof(float));
}

void ReducedInputs::prepare() {
  tasks_.clear();
  for (const auto& [first, count, adapter] : resources_.adapted.stretches(x_.value.axis)) {
    const PackedReduction* reduction = adapter != nullptr ? adapter->reduction(group_) : nullptr;
    for (size_t done = 0; reduction != nullptr && done < count; done += kRowsReducedAtOnce) {
      for (size_t panel = 0; panel < reduction->down->panels(); ++panel) {
        tasks_.push_back(
            {reduction, panel, first + done, std::min(kRowsReducedAtOnce, count - done)});
      }
    }
  }
  if (tasks_.empty()) return;

  resources_.pool.for_each(tasks_.size(), [&](size_t index, size_t thread) {
    const auto& [reduction, panel, first_row, rows] = tasks_[index];
    const Task& next = tasks_[(index + 1) % tasks_.size()];
    resources_.adapted.reduce(*reduction, {.kernels = resources_.kernels,
                                           .x = x_,
                                           .first_row = first_row,
                                           .rows = rows,
                                           .panel = panel,
                                           .sums = resources_.thread_scratch.at<float>(thread, 0),
                                           .upcoming = next.reduction->down->panel(next.panel)});
  });
}

}  // namespace isoline::backends::cpu
