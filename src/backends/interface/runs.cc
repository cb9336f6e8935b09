#include "backends/interface/runs.h"

#include <algorithm>

namespace isoline::backends {

Runs::Runs(const checkpoint::Quantization& format, size_t columns)
    : length(run_length(format.code)),
      per_group(ceil_div(format.group, length)),
      pairs_count(limits_pairs(format.code)),
      order(format.groups(columns) * per_group * length, kPadding),
      factors(format.column_factors) {
  std::vector<size_t> filled(format.groups(columns));
  size_t end = 0;
  for (size_t column = 0; column < columns; ++column) {
    const size_t group = format.group_of(column);
    const size_t place = group * per_group * length + filled[group]++;
    order[place] = static_cast<uint32_t>(column);
    is_identity &= place == column;
    end = std::max(end, place + 1);
  }
  order.resize(round_up(end, length));
  is_identity &= order.size() == columns;
}

}  // namespace isoline::backends
