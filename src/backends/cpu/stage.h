#pragma once

#include <memory>

#include "backends/cpu/activations.h"
#include "backends/cpu/adapted_rows.h"
#include "backends/cpu/cache.h"
#include "backends/cpu/packed_weights.h"
#include "backends/cpu/rotary_angles.h"
#include "backends/cpu/scratch.h"

namespace isoline::backends::cpu {

// What the stages of one backend share.
struct Resources {
  const Kernels& kernels;
  ThreadPool& pool;
  collective::Link* link;
  Precision precision;
  PackedWeights weights;
  Activations activations;
  Cache cache;
  RotaryAngles angles;
  AdaptedRows adapted;
  Scratch thread_scratch;  // A copy for each thread.
  Scratch shared_scratch;  // One copy.
};

// Runs one fused group of the graph: it divides the work among threads and calls the kernels.
class Stage {
 public:
  Stage() = default;
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  virtual ~Stage() = default;

  virtual void run(const Step& step) = 0;
};

// For kLinears, kLinearAdd, kLinearGelu and kGatedLinears.
std::unique_ptr<Stage> make_linear_stage(const graph::Group& group, Resources& resources);
std::unique_ptr<Stage> make_attention_stage(const graph::Graph& graph, const graph::Group& group,
                                            Resources& resources);
// For kGatedDelta, and a convolution.
std::unique_ptr<Stage> make_recurrent_stage(const graph::Group& group, Resources& resources);
// For kGatedDispatch, kCombineAdd and a combine.
std::unique_ptr<Stage> make_expert_stage(const graph::Group& group, Resources& resources);
std::unique_ptr<Stage> make_gather_stage(const graph::Node& node, Resources& resources);
// For any other node that stands alone.
std::unique_ptr<Stage> make_row_stage(const graph::Node& node, Resources& resources);

}  // namespace isoline::backends::cpu
