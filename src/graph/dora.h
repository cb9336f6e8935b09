#pragma once

#include "base/thread_pool.h"
#include "graph/graph.h"

namespace isoline::graph {

// DoRA rescales each output channel of the adapted matrix to a learned length. These are the
// factors that do so. A linear's channels are its rows, and a table's are its columns.
std::vector<float> dora_gains(const Weight& base, const LowRank& low_rank, bool is_table,
                              const std::vector<float>& lengths, ThreadPool& pool);

}  // namespace isoline::graph
