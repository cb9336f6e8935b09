#include "backends/cpu/lora_shrink.h"

namespace isoline::backends::cpu {
namespace {

// Few, since a stretch has only a panel or two to share between the threads.
constexpr size_t kRowsShrunkAtOnce = 48;

}  // namespace

LoraShrink::LoraShrink(const Activation& x, graph::ValueId group, Resources& resources)
    : x_(x), group_(group), resources_(resources) {
  resources.thread_scratch.reserve(kRowsShrunkAtOnce * kPanelWidth * sizeof(float));
}

void LoraShrink::prepare() {
  tasks_.clear();
  for (const auto& [first, count, adapter] : resources_.adapted.stretches(x_.value.axis)) {
    const PackedShrink* shrink = adapter != nullptr ? adapter->shrink(group_) : nullptr;
    for (size_t done = 0; shrink != nullptr && done < count; done += kRowsShrunkAtOnce) {
      for (size_t panel = 0; panel < shrink->down->panels(); ++panel) {
        tasks_.push_back({shrink, panel, first + done, std::min(kRowsShrunkAtOnce, count - done)});
      }
    }
  }
  if (tasks_.empty()) return;

  resources_.pool.for_each(tasks_.size(), [&](size_t index, size_t thread) {
    const auto& [shrink, panel, first_row, rows] = tasks_[index];
    const Task& next = tasks_[(index + 1) % tasks_.size()];
    resources_.adapted.shrink(*shrink, {.kernels = resources_.kernels,
                                        .x = x_,
                                        .first_row = first_row,
                                        .rows = rows,
                                        .panel = panel,
                                        .sums = resources_.thread_scratch.at<float>(thread, 0),
                                        .prefetch_next = next.shrink->down->panel(next.panel)});
  });
}

}  // namespace isoline::backends::cpu
