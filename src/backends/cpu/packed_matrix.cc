#include "backends/cpu/packed_matrix.h"

#include <algorithm>
#include <bit>

namespace isoline::backends::cpu {

void PackedMatrix::multiply_panels(const PanelTask& task, size_t count) const {
  const size_t digits = input_form() != nullptr ? input_form()->digits : 1;
  if (count > 1 && task.rows * digits <= task.kernels.rows_abreast) {
    return multiply_abreast(task, count);
  }
  PanelTask each = task;
  for (size_t i = 0; i < count; ++i, ++each.panel, each.sums += task.rows * kPanelWidth) {
    each.upcoming = i + 1 < count ? panel(each.panel + 1) : task.upcoming;
    multiply(each);
  }
}

// Each thread keeps two tasks, so that one that falls behind can be helped.
size_t panels_per_task(size_t panels, size_t threads) {
  return std::bit_floor(std::clamp<size_t>(panels / (2 * threads), 1, kMaxAbreast));
}

}  // namespace isoline::backends::cpu
