#pragma once

#include <map>

#include "backends/interface/backend.h"
#include "backends/pjrt/device/client.h"

namespace isoline::backends::pjrt {

// A tensor that stays on the device.
struct Parameter {
  TensorType type;
  Buffer buffer;

  explicit operator bool() const { return !type.dims.empty(); }
};

// Matrices of one shape and format: a node's own, or one for each of its experts. All parts have
// them along their first axis.
struct MatrixStack {
  size_t columns = 0;
  DType dtype = DType::kF32;
  std::optional<checkpoint::Quantization> format;
  // [matrices, rows, columns], with a byte for a code of more than four bits. Of nibbles, the
  // second half of a row is in the high halves.
  Parameter values;
  Parameter scales;          // [matrices, rows, groups], with any factors folded in.
  Parameter zeros;           // Likewise.
  Parameter offsets;         // Likewise.
  Parameter groups;          // [matrices, columns], if they are out of order.
  Parameter column_factors;  // Likewise, if there are any.
};

// Padded with zeros to one rank, so that every adapter runs on the same programs.
struct LowRankStack {
  MatrixStack down;
  MatrixStack up;
  Parameter scales;  // [matrices, 1, 1]
  Parameter gains;   // [matrices, 1, outputs]
};

// What one node's program takes. Those that its op has no use for are empty.
struct NodeParameters {
  MatrixStack matrices;
  std::optional<LowRankStack> low_rank;
  Parameter bias;
  // An op's other vectors or tables, in the order in which it declares them.
  Parameter first;
  Parameter second;
};

using Parameters = std::map<const graph::Node*, std::shared_ptr<const NodeParameters>>;

// Puts a graph's weights on a device, in their stored width.
class ParameterLoader {
 public:
  // With no client it only counts. With an adapters' `rank`, every matmul has a low-rank part.
  ParameterLoader(const Client* client, size_t device, const Rounding& rounding, size_t rank)
      : client_(client), device_(device), rounding_(rounding), rank_(rank) {}

  Parameters load(const graph::Graph& graph);
  // Shares what the adapter leaves alone with `base`.
  Parameters adapt(const graph::Graph& graph, const Parameters& base,
                   const graph::Adapter& adapter);
  size_t bytes() const { return bytes_; }

 private:
  using Weights = std::vector<std::optional<graph::Weight>>;
  using Fill = std::function<void(std::span<std::byte> out)>;

  NodeParameters load_node(const graph::Graph& graph, const graph::Op& op,
                           const MatrixStack* known);
  void load_products(const graph::Op& op, const MatrixStack* known, NodeParameters& out);
  MatrixStack stack(const std::vector<graph::Weight>& weights);
  MatrixStack stack_plain(const Weights& weights, size_t rows, size_t columns, DType dtype);
  MatrixStack stack_quantized(const std::vector<graph::Weight>& weights);
  LowRankStack stack_low_ranks(const std::vector<std::optional<graph::LowRank>>& low_ranks,
                               size_t inputs, size_t outputs, bool is_table);
  Parameter floats(Dims dims, const std::function<std::vector<float>(size_t index)>& read);
  Parameter upload(TensorType type, const Fill& fill);

  const Client* client_;
  size_t device_;
  Rounding rounding_;
  size_t rank_;
  size_t bytes_ = 0;
  std::map<TensorType, Parameter> zeros_;
  std::map<std::string, MatrixStack> tied_;  // By name, those outside the layers.
};

}  // namespace isoline::backends::pjrt
