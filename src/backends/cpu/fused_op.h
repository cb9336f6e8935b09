#pragma once

#include <memory>

#include "backends/cpu/activations.h"
#include "backends/cpu/adapted_rows.h"
#include "backends/cpu/packed_weights.h"
#include "backends/cpu/paged_kv_cache.h"
#include "backends/cpu/rotary_angles.h"
#include "backends/cpu/scratch.h"

namespace isoline::backends::cpu {

// What the fused ops of one backend share.
struct Resources {
  const Kernels& kernels;
  ThreadPool& pool;
  collective::Link* link;
  Precision precision;
  const PackedWeights& weights;
  Activations activations;
  PagedKvCache cache;
  RotaryAngles angles;
  AdaptedRows adapted;
  Scratch thread_scratch;  // A copy for each thread.
  Scratch shared_scratch;  // One copy.
};

// Runs one fused group of the graph: it divides the work among threads and calls the kernels.
class FusedOp {
 public:
  FusedOp() = default;
  FusedOp(const FusedOp&) = delete;
  FusedOp& operator=(const FusedOp&) = delete;
  virtual ~FusedOp() = default;

  virtual void run(const Step& step) = 0;
};

// For kLinears, kLinearAdd, kLinearUnary and kGatedLinears.
std::unique_ptr<FusedOp> make_linear_op(const graph::Group& group, Resources& resources);
std::unique_ptr<FusedOp> make_attention_op(const graph::Graph& graph, const graph::Group& group,
                                           Resources& resources);
// For kGatedDelta, and a convolution.
std::unique_ptr<FusedOp> make_recurrent_op(const graph::Group& group, Resources& resources);
// For kGatedDispatch, kCombineAdd, a dispatch and a combine.
std::unique_ptr<FusedOp> make_moe_op(const graph::Group& group, Resources& resources);
std::unique_ptr<FusedOp> make_head_linear_op(const graph::Node& node, Resources& resources);
std::unique_ptr<FusedOp> make_all_gather_op(const graph::Node& node, Resources& resources);
// For any other node that stands alone.
std::unique_ptr<FusedOp> make_row_op(const graph::Node& node, Resources& resources);

}  // namespace isoline::backends::cpu
