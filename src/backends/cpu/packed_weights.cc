#include "backends/cpu/packed_weights.h"

#include <algorithm>
#include <utility>

namespace isoline::backends::cpu {
namespace {

std::unique_ptr<PackedMatrix> make_matrix(const graph::Weight& weight, DType dtype, size_t terms) {
  if (!weight.quantization()) return make_plain_matrix(weight, dtype);
  return quantizes_activations(weight.quantization()->code) ? make_integer_matrix(weight, terms)
                                                            : make_fp8_matrix(weight);
}

std::unique_ptr<PackedMatrix> make_matrix(const graph::Weight& weight, const Precision& precision,
                                          bool is_lm_head = false) {
  const auto& format = weight.quantization();
  return make_matrix(weight, precision.weights(weight.dtype()),
                     format ? residual_terms(*format, precision.terms, is_lm_head) : 1);
}

// By name, since an embedding that is tied to the head shares its matrix.
bool is_lm_head(const graph::Graph& graph, const graph::Weight& weight) {
  return std::ranges::any_of(graph.nodes, [&](const graph::Node& node) {
    const auto* linear = node.as<graph::Linear>();
    return linear != nullptr && linear->is_lm_head && linear->weight.name() == weight.name();
  });
}

std::vector<graph::Weight> matrices_to_pack(const graph::Graph& graph) {
  std::vector<graph::Weight> matrices = graph::matrices_of(graph);
  for (const graph::Node& node : graph.nodes) {
    if (const auto* heads = node.as<graph::HeadLinear>()) {
      std::ranges::copy(heads->matrices, std::back_inserter(matrices));
    }
  }
  return matrices;
}

}  // namespace

checkpoint::PanelLayout layout_of(const graph::Weight& weight, DType dtype) {
  return make_matrix(weight, dtype, 1)->layout();
}

void pack_rows(const graph::Weight& weight, DType dtype, Range rows, std::byte* out) {
  const graph::Weight part = weight.select_rows(std::make_shared<const std::vector<size_t>>(
      checkpoint::consecutive_rows(rows.first, rows.count)));
  const std::unique_ptr<PackedMatrix> matrix = make_matrix(part, dtype, 1);
  thread_local std::vector<std::byte> buffer;
  matrix->place(out);
  matrix->pack(part, 0, rows.count, buffer);
}

size_t PackedWeights::bytes_for(const graph::Graph& graph, const Precision& precision) {
  size_t bytes = 0;
  for (const graph::Weight& weight : matrices_to_pack(graph)) {
    bytes += make_matrix(weight, precision)->bytes();
  }
  return bytes;
}

PackedWeights::PackedWeights(const graph::Graph& graph, const Precision& precision,
                             ThreadPool& pool) {
  struct Job {
    const graph::Weight* weight;
    PackedMatrix* matrix;
    size_t first_channel;
    bool suits;  // Its panels need only be copied.
  };
  const std::vector<graph::Weight> weights = matrices_to_pack(graph);
  std::vector<Job> jobs;
  size_t bytes = 0;
  for (const graph::Weight& weight : weights) {
    const auto& matrix = matrices_[weight.name()] =
        make_matrix(weight, precision, is_lm_head(graph, weight));
    const checkpoint::Packing* packing = weight.packing();
    const bool suits = packing != nullptr && *packing->layout == matrix->layout();
    if (suits && packing->in_place) {
      matrix->place(const_cast<std::byte*>(packing->data));
      files_.insert(packing->file);
      continue;
    }
    bytes += matrix->bytes();
    for (size_t first = 0; first < weight.rows(); first += kChannelsAtOnce) {
      jobs.push_back({&weight, matrix.get(), first, suits});
    }
  }
  memory_ = PageBuffer(bytes);
  std::byte* next = memory_.data();
  for (const Job& job : jobs) {
    if (job.first_channel == 0) job.matrix->place(std::exchange(next, next + job.matrix->bytes()));
  }

  std::vector<std::vector<std::byte>> buffers(pool.size());
  pool.for_each(jobs.size(), [&](size_t index, size_t thread) {
    const auto& [weight, matrix, first, suits] = jobs[index];
    const size_t count = std::min(kChannelsAtOnce, weight->rows() - first);
    if (!suits) return matrix->pack(*weight, first, count, buffers[thread]);
    const checkpoint::Packing& packing = *weight->packing();
    const size_t size = packing.layout->panel_bytes;
    std::copy_n(packing.data + first / kPanelWidth * size, ceil_div(count, kPanelWidth) * size,
                matrix->panel(first / kPanelWidth));
    packing.file->check_unchanged();
  });
}

}  // namespace isoline::backends::cpu
