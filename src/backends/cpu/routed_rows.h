#pragma once

#include <vector>

#include "backends/cpu/fused_op.h"
#include "backends/cpu/quantized_activations.h"

namespace isoline::backends::cpu {

// The rows of a step, sorted by the experts that they are routed to and gathered in the form that
// those multiply, so that an expert's weights are read once for all its rows.
class RoutedRows {
 public:
  static constexpr size_t kMaxBatchRows = 132;  // Their inputs and sums stay in L2.

  // A row and one of its experts, which is its `slot`th.
  struct Pick {
    uint32_t row;
    uint32_t slot;
  };

  // Consecutive picks with one expert, and with one adapter if that changes the expert.
  struct Batch {
    size_t expert;
    size_t first;
    size_t count;
    const PackedAdapter* adapter;
  };

  // The `nodes` are dispatches of one input, or a combine. Each is a *bank* of experts.
  RoutedRows(std::span<const graph::Node* const> nodes, Resources& resources);

  // How much of the start of each thread's scratch is taken.
  static constexpr size_t thread_bytes(size_t banks) {
    return (kMaxResidualTerms + banks) * kMaxBatchRows * kPanelWidth * sizeof(float);
  }

  size_t rows(const Step& step) const { return x_.rows(step); }
  // Cuts the rows into this many ranges, and sorts each on its own.
  void prepare(const Step& step, size_t ranges);

  // By range, and then by expert.
  std::span<const Batch> batches() const { return batches_; }
  std::span<const Batch> batches(size_t range) const {
    return batches().subspan(starts_[range], starts_[range + 1] - starts_[range]);
  }
  std::span<const Pick> picks(const Batch& batch) const {
    return std::span(picks_).subspan(batch.first, batch.count);
  }
  float share(Pick pick) const { return *routes_.floats(pick.row, top_k_ + pick.slot); }

  const PackedMatrix& weight(size_t bank, const Batch& batch) const {
    return *experts_[batch.expert][bank].weight;
  }
  // How many panels each task of this step should take, if there are `panels` in all.
  size_t task_width(size_t panels) const;
  // That many panels, or fewer, of an expert's results for a batch: [panels][rows][kPanelWidth], in
  // the thread's scratch. Each bank has its own place there.
  float* multiply(size_t bank, const Batch& batch, Range panels, const std::byte* prefetch_next,
                  size_t thread) const;

 private:
  struct Projection {
    const PackedMatrix* weight;
    graph::ValueId node;
    std::vector<float> bias;  // Empty, or padded to whole panels.
    std::optional<RowQuantizer>
        quantizer;       // None if it takes floats, or an earlier bank's integers.
    size_t rounded = 0;  // Where its integers are in the shared scratch.
  };

  void sort(Range rows);
  const PackedAdapter* adapter_for(size_t expert, Pick pick) const;
  void gather(const Batch& batch, size_t thread) const;
  void finish(const Projection& projection, const PackedDelta* delta, const Batch& batch,
              PanelTask task) const;
  Activation gathered() const;
  std::byte* rounded(const Projection& projection, const Batch& batch) const;

  Resources& resources_;
  Activation x_;
  Activation routes_;
  size_t top_k_;
  size_t width_;                                  // Of an expert's input.
  size_t slot_step_;                              // Zero if a row's experts share their input.
  std::vector<std::vector<Projection>> experts_;  // Each with its banks.
  size_t rounded_bytes_ = 0;                      // Of a pick.
  size_t floats_at_ = 0;                          // In the shared scratch.

  std::vector<Pick> picks_;
  std::vector<Batch> batches_;
  std::vector<size_t> starts_;  // Of each range's batches.
  std::vector<size_t> places_;  // By expert, while sorting.
};

}  // namespace isoline::backends::cpu
