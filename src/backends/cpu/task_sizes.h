#pragma once

#include <algorithm>

#include "base/arithmetic.h"
#include "base/range.h"
#include "base/thread_pool.h"

// How ops are cut into tasks for any number of threads. No cut changes a bit.
namespace isoline::backends::cpu {

// A matmul task's inputs and sums stay in L2. Tiles of 4 and of 6 rows both divide it.
inline constexpr size_t kMaxTaskRows = 264;

// How many threads a light op, such as a norm, repays waking for so many elements.
inline size_t useful_threads(size_t elements, size_t threads) {
  constexpr size_t kLeastTaskElements = 8192;
  return std::clamp<size_t>(elements / kLeastTaskElements, 1, threads);
}

// Calls body(row, thread) for each row of such an op.
template <typename Body>
void for_each_row(ThreadPool& pool, size_t rows, size_t width, const Body& body) {
  constexpr size_t kMostRows = 8;
  const size_t tasks =
      std::clamp(useful_threads(rows * width, pool.size()), ceil_div(rows, kMostRows), rows);
  pool.for_each(tasks, [&](size_t task, size_t thread) {
    const Range own = Range{0, rows}.part(task, tasks);
    for (size_t row = own.first; row < own.end(); ++row) body(row, thread);
  });
}

// Into how many blocks a matmul's rows are cut, if each block has a task for each of `columns`.
// More blocks fill the last round of tasks better, but each reads the weights again.
inline size_t row_blocks(size_t rows, size_t columns, size_t threads) {
  constexpr size_t kLeastRows = 32;           // As many as AMX needs.
  constexpr size_t kRowsWorthOfWeights = 16;  // Reading them costs about as much as so many rows.
  const auto cost = [&](size_t blocks) {
    return ceil_div(blocks * columns, threads) * (ceil_div(rows, blocks) + kRowsWorthOfWeights);
  };
  size_t best = ceil_div(rows, kMaxTaskRows);
  for (size_t blocks = best + 1; blocks <= rows / kLeastRows; ++blocks) {
    if (cost(blocks) < cost(best)) best = blocks;
  }
  return best;
}

}  // namespace isoline::backends::cpu
