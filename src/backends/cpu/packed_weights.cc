#include "backends/cpu/packed_weights.h"

#include <algorithm>

namespace isoline::backends::cpu {
namespace {

Panels layout_of(const graph::Weight& weight, const Precision& precision, std::byte* data) {
  return {data, precision.weights(weight.dtype()), weight.rows(), weight.columns()};
}

}  // namespace

size_t PackedWeights::bytes_for(const graph::Graph& graph, const Precision& precision) {
  size_t bytes = 0;
  for (const graph::Weight& weight : graph::matrices_of(graph)) {
    bytes += layout_of(weight, precision, nullptr).bytes();
  }
  return bytes;
}

PackedWeights::PackedWeights(const graph::Graph& graph, const Precision& precision,
                             ThreadPool& pool)
    : memory_(bytes_for(graph, precision)) {
  struct Job {
    const graph::Weight* weight;
    const Panels* panels;
    size_t first_channel;
  };
  const std::vector<graph::Weight> weights = graph::matrices_of(graph);
  std::vector<Job> jobs;
  std::byte* next = memory_.data();
  for (const graph::Weight& weight : weights) {
    const Panels& panels = matrices_[weight.name()] = layout_of(weight, precision, next);
    next += panels.bytes();
    for (size_t first = 0; first < panels.channels; first += kPanelWidth) {
      jobs.push_back({&weight, &panels, first});
    }
  }

  std::vector<std::vector<std::byte>> buffers(pool.size());
  pool.for_each(jobs.size(), [&](size_t index, size_t thread) {
    const Job& job = jobs[index];
    const size_t count = std::min(kPanelWidth, job.panels->channels - job.first_channel);
    job.weight->read_rows(job.first_channel, count, job.panels->dtype, buffers[thread]);
    job.panels->write_channels(job.first_channel, count, buffers[thread].data());
  });
}

}  // namespace isoline::backends::cpu
