#include "graph/dora.h"

#include <cmath>

#include "base/arithmetic.h"

namespace isoline::graph {

std::vector<float> dora_gains(const Weight& base, const LowRank& low_rank, bool is_table,
                              const std::vector<float>& lengths, ThreadPool& pool) {
  // Each row of the matrix gains a mix of these directions.
  const Weight& mixes = is_table ? low_rank.down : low_rank.up;
  const Matrix directions = is_table ? transposed(low_rank.up.read_rows(0, base.columns()))
                                     : low_rank.down.read_rows(0, low_rank.down.rows());

  // The parts are fixed, so that the number of threads cannot change a sum.
  constexpr size_t kRowsPerPart = 256;
  std::vector<std::vector<double>> parts(ceil_div(base.rows(), kRowsPerPart));
  pool.for_each(parts.size(), [&](size_t part, size_t /*thread*/) {
    const size_t first = part * kRowsPerPart;
    Matrix rows = base.read_rows(first, std::min(kRowsPerPart, base.rows() - first));
    const Matrix mix = mixes.read_rows(first, rows.rows());
    std::vector<double>& squares = parts[part];
    squares.resize(is_table ? rows.columns() : rows.rows());
    for (size_t i = 0; i < rows.rows(); ++i) {
      const std::span<float> row = rows.row(i);
      for (size_t j = 0; j < directions.rows(); ++j) {
        const float amount = mix.row(i)[j] * low_rank.scale;
        const std::span<const float> direction = directions.row(j);
        for (size_t k = 0; k < row.size(); ++k) row[k] += amount * direction[k];
      }
      for (size_t k = 0; k < row.size(); ++k) squares[is_table ? k : i] += double{row[k]} * row[k];
    }
  });

  std::vector<double> squares(lengths.size());
  for (size_t part = 0; part < parts.size(); ++part) {
    const size_t first = is_table ? 0 : part * kRowsPerPart;
    for (size_t i = 0; i < parts[part].size(); ++i) squares[first + i] += parts[part][i];
  }
  std::vector<float> gains(lengths.size());
  for (size_t i = 0; i < gains.size(); ++i) {
    gains[i] = squares[i] > 0 ? static_cast<float>(lengths[i] / std::sqrt(squares[i])) : 0;
  }
  return gains;
}

}  // namespace isoline::graph
