#include "backends/cpu/packed_matrix.h"

#include <algorithm>
#include <bit>

namespace isoline::backends::cpu {

size_t PackedMatrix::multi_stream_rows(const Kernels& kernels) const {
  const InputForm* form = input_form();
  return form != nullptr ? kernels.multi_stream_rows(&form->format) / form->terms
                         : kernels.multi_stream_rows(nullptr);
}

void PackedMatrix::multiply_panels(const PanelTask& task, size_t count) const {
  if (count > 1 && task.rows <= multi_stream_rows(task.kernels)) {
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
