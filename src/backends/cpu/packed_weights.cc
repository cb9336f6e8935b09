#include "backends/cpu/packed_weights.h"

#include <algorithm>

namespace isoline::backends::cpu {
namespace {

// Where a checkpoint stores channels as columns, fewer at once would make its reads too short.
constexpr size_t kChannelsAtOnce = 4 * kPanelWidth;

std::unique_ptr<PackedMatrix> make_matrix(const graph::Weight& weight, const Precision& precision) {
  if (!weight.quantization()) return make_plain_matrix(weight, precision.weights(weight.dtype()));
  return takes_runs(weight.quantization()->code) ? make_integer_matrix(weight, precision.digits)
                                                 : make_fp8_matrix(weight);
}

}  // namespace

size_t PackedWeights::bytes_for(const graph::Graph& graph, const Precision& precision) {
  size_t bytes = 0;
  for (const graph::Weight& weight : graph::matrices_of(graph)) {
    bytes += make_matrix(weight, precision)->bytes();
  }
  return bytes;
}

PackedWeights::PackedWeights(const graph::Graph& graph, const Precision& precision,
                             ThreadPool& pool)
    : memory_(bytes_for(graph, precision)) {
  struct Job {
    const graph::Weight* weight;
    const PackedMatrix* matrix;
    size_t first_channel;
  };
  const std::vector<graph::Weight> weights = graph::matrices_of(graph);
  std::vector<Job> jobs;
  std::byte* next = memory_.data();
  for (const graph::Weight& weight : weights) {
    const auto& matrix = matrices_[weight.name()] = make_matrix(weight, precision);
    matrix->place(next);
    next += matrix->bytes();
    for (size_t first = 0; first < weight.rows(); first += kChannelsAtOnce) {
      jobs.push_back({&weight, matrix.get(), first});
    }
  }

  std::vector<std::vector<std::byte>> buffers(pool.size());
  pool.for_each(jobs.size(), [&](size_t index, size_t thread) {
    const auto& [weight, matrix, first] = jobs[index];
    matrix->pack(*weight, first, std::min(kChannelsAtOnce, weight->rows() - first),
                 buffers[thread]);
  });
}

}  // namespace isoline::backends::cpu
