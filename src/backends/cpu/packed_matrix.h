#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backends/cpu/activations.h"
#include "checkpoint/packing.h"

namespace isoline::backends::cpu {

// The form in which an integer matrix takes its inputs.
struct InputForm {
  IntegerFormat format;
  QuantBlocks blocks;
  size_t terms;

  // Of one residual term of one row: the inputs that share a scale, and then all of them.
  size_t scaled_bytes() const {
    return blocks.per_scale > 1 ? sizeof(ActivationSuperBlock) : sizeof(ActivationBlock);
  }
  size_t row_bytes() const { return blocks.scales() * scaled_bytes(); }

  bool operator==(const InputForm& other) const {
    return format.code == other.format.code && format.has_zeros == other.format.has_zeros &&
           format.has_offsets == other.format.has_offsets && blocks == other.blocks;
  }
};

// Some rows of a value, times one panel.
struct PanelTask {
  const Kernels& kernels;
  const Activation& x;
  const std::byte* rounded;  // [scales][all_rows][residual terms], if the matrix has an input form.
  size_t all_rows;
  size_t first_row;
  size_t rows;
  size_t panel;
  float* sums;   // [rows][kPanelWidth]
  float* spare;  // Room for as many again, kMaxResidualTerms times.
  const std::byte* prefetch_next;
  bool accumulate = false;  // Continue the chains already in `sums`. Only for a plain matrix.
  const Epilogue* epilogue = nullptr;  // See GemmArgs.
};

// A matrix in its stored width, as consecutive panels in the layout that its kernel reads.
class PackedMatrix {
 public:
  PackedMatrix(const PackedMatrix&) = delete;
  PackedMatrix& operator=(const PackedMatrix&) = delete;
  virtual ~PackedMatrix() = default;

  size_t panels() const { return panels_; }
  size_t bytes() const { return panels_ * panel_bytes_; }
  std::byte* panel(size_t index) const { return data_ + index * panel_bytes_; }
  // `memory` outlives the matrix. For `pack` it must be zeroed.
  void place(std::byte* memory) { data_ = memory; }

  // Reads channels from the start of a panel on. `buffer` is the calling thread's.
  virtual void pack(const graph::Weight& weight, size_t first, size_t count,
                    std::vector<std::byte>& buffer) const = 0;
  virtual checkpoint::PanelLayout layout() const = 0;
  virtual void read_channel(size_t channel, std::span<float> out) const = 0;
  virtual void multiply(const PanelTask& task) const = 0;
  virtual const InputForm* input_form() const { return nullptr; }

  // The most rows for which it pays to read several panels at once.
  size_t multi_stream_rows(const Kernels& kernels) const;
  // The task for `count` consecutive panels, up to kMaxStreams. Their sums follow each other, and
  // so do the panels that are upcoming.
  void multiply_panels(const PanelTask& task, size_t count) const;

 protected:
  explicit PackedMatrix(size_t channels) : panels_(ceil_div(channels, kPanelWidth)) {}

  // `multiply_panels` for so few rows that the panels are read as parallel streams.
  virtual void multi_stream_gemv(const PanelTask& task, size_t count) const = 0;

  size_t panel_bytes_ = 0;

 private:
  size_t panels_;
  std::byte* data_ = nullptr;
};

// How many panels a task of few rows should take, out of `panels` that `threads` share.
size_t panels_per_task(size_t panels, size_t threads);

std::unique_ptr<PackedMatrix> make_plain_matrix(const graph::Weight& weight, DType dtype);
std::unique_ptr<PackedMatrix> make_fp8_matrix(const graph::Weight& weight);
std::unique_ptr<PackedMatrix> make_integer_matrix(const graph::Weight& weight, size_t terms);

}  // namespace isoline::backends::cpu
