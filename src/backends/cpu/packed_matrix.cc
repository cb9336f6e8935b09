#include "backends/cpu/packed_matrix.h"

#include <algorithm>
#include <bit>

namespace isoline::backends::cpu {

void PackedMatrix::multiply_panels(const PanelTask& task, size_t count) const {
  const size_t terms = input_form() != nullptr ? input_form()->terms : 1;
  if (count > 1 && task.rows * terms <= task.kernels.multi_stream_rows) {
    return multi_stream_gemv(task, count);
  }
  PanelTask each = task;
  for (size_t i = 0; i < count; ++i, ++each.panel, each.sums += task.rows * kPanelWidth) {
    each.prefetch_next = i + 1 < count ? panel(each.panel + 1) : task.prefetch_next;
    multiply(each);
  }
}

// Each thread keeps two tasks, so that one that falls behind can be helped.
size_t panels_per_task(size_t panels, size_t threads) {
  return std::bit_floor(std::clamp<size_t>(panels / (2 * threads), 1, kMaxStreams));
}

}  // namespace isoline::backends::cpu
