#pragma once

#include <functional>
#include <optional>
#include <string>

#include "backends/interface/runner.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "base/matrix.h"
#include "base/thread_pool.h"
#include "graph/adapter.h"
#include "graph/fuse.h"

namespace isoline::backends {

// The most that a backend will be asked for.
struct Capacity {
  size_t tokens = 0;   // In one step.
  size_t outputs = 0;  // In one step.
  size_t blocks = 0;
  size_t state_blocks = 0;  // How many of them one recurrent state takes, as the Footprint says.

  std::vector<graph::CacheGroup> cache_groups{graph::CacheGroup()};  // The graph's.
  bool whole_sequences = false;  // The graph is not causal, so each must fit in one step.

  // The most blocks that a sequence ever holds in one group: its window, and one step beyond it.
  size_t blocks_for(size_t length, const graph::CacheGroup& group) const {
    const size_t all = ceil_div(length, kBlockTokens);
    return group.window ? std::min(all, ceil_div(*group.window - 1 + tokens, kBlockTokens) + 1)
                        : all;
  }

  // In all groups, and for its recurrent state.
  size_t blocks_for(size_t length) const {
    size_t count = state_blocks;
    for (const graph::CacheGroup& group : cache_groups) count += blocks_for(length, group);
    return count;
  }

  // The first of a group's blocks that the token at this position reads.
  size_t first_needed(size_t group, size_t position) const {
    const size_t window = cache_groups[group].window.value_or(SIZE_MAX);
    return (position - std::min(position, window - 1)) / kBlockTokens;
  }

  // The entries in the block table of a sequence of this length.
  size_t table_size(size_t length) const {
    return ceil_div(length, kBlockTokens) * cache_groups.size();
  }
  // What the cache holds where no window has passed anything.
  size_t cached_tokens() const { return blocks / cache_groups.size() * kBlockTokens; }
};

// The memory that a backend will take, known before it takes any.
struct Footprint {
  size_t weights = 0;
  size_t workspace = 0;  // At full capacity.
  size_t per_block = 0;
  size_t state_blocks = 0;
  size_t on_host = 0;  // Beside all that, if the device has memory of its own.
};

// Where a backend rounds on purpose. The self-check allows for this and for nothing more.
struct Rounding {
  std::optional<DType> weights;  // Of plain matrices; none if they keep their stored type.
  // Of what enters a matmul: the inputs of linears, scaled queries and attention weights.
  DType operands = DType::kF32;
  DType cache = DType::kF32;  // FP8 holds keys and values over their scales.
  size_t terms = 0;           // Of the inputs of integer weights, if rounded; see quant_blocks.h.
  // Whatever the batch or the chunking. If not, a compiler orders the arithmetic, and may even
  // compute a value twice. A trace then shows the inputs of matmuls before they are rounded.
  bool keeps_bits = true;

  std::string arithmetic;  // How the tensor cores or AMX round; empty for portable numerics.
  // Whether `weights` and `operands` also apply to LoRA's A and B, and to what lies between them.
  bool rounds_lora = true;

  std::optional<DType> lora_weights() const { return rounds_lora ? weights : std::nullopt; }
  DType lora_operands() const { return rounds_lora ? operands : DType::kF32; }
  DType traced_operands() const { return keeps_bits ? operands : DType::kF32; }
};

// What no engine could exceed on a device.
struct Limits {
  double bytes_per_second;  // Read from memory.
  double flops;             // Of the widest dot product that suits the operands.
};

// A group of nodes that has just run.
struct Trace {
  const graph::Graph& graph;  // As the backend runs it, after its passes.
  const graph::Group& group;
  std::string_view kernel;
  std::function<Matrix(graph::ValueId)> read;  // For the group's inputs and outputs.
};
using Observer = std::function<void(const Trace&)>;

// Runs a graph, and owns the layout of its weights and cache.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // Returns a row of logits for each of step.outputs, valid until the next call. `observer` may be
  // empty.
  virtual MatrixView run(const Step& step, const Observer& observer) = 0;

  // Runs a step for a `watcher` that only times the step, or ends it by throwing. It may be shown
  // only this process's share of the work, which spares gathering every value from every rank.
  virtual MatrixView run_watched(const Step& step, const Observer& watcher) {
    return run(step, watcher);
  }

  // Null unless the backend samples on its own device. Else a HostRunner does it.
  virtual Runner* runner() { return nullptr; }

  // Null unless it runs on other threads than it was given. They are free between steps.
  virtual ThreadPool* own_pool() { return nullptr; }

  // The graph's second result, for the step that has just run.
  virtual Matrix hidden(const Step& /*step*/) const {
    fail("the {} backend gives no hidden states", describe());
  }

  // Any thread may call this, even during a step.
  virtual std::shared_ptr<const LoadedAdapter> load(const graph::Adapter& /*adapter*/) const {
    fail("the {} backend takes no adapters", describe());
  }

  // A cache block as bytes, in this backend's own layout. The size is 0 if blocks cannot be moved.
  // Any thread may call these, even during a step, if that step does not write the block or read
  // one that is being imported.
  virtual size_t block_bytes() const { return 0; }
  virtual void export_block(BlockId /*block*/, std::span<std::byte> /*out*/) const {}
  virtual void import_block(BlockId /*block*/, std::span<const std::byte> /*bytes*/) {}

  // Has the operating system provide a block's memory now, if a step would else wait for that.
  virtual void prefault_block(BlockId /*block*/) {}

  // The limits within which steps should be planned, given those that it was made for.
  virtual Capacity adjust(const Capacity& planned) const { return planned; }
  // Names its static shapes, if it has any. Each has programs of its own, to be checked.
  virtual std::vector<std::string> buckets() const { return {}; }

  // For the self-check: holds each variant of a kernel to the one that a short prompt uses.
  virtual void check_kernel_variants() {}
  // Measures them now, unless they are the host's.
  virtual std::optional<Limits> measure_limits() { return std::nullopt; }

  virtual Rounding rounding() const = 0;

  // For the log: "cpu, avx2 kernels".
  virtual std::string describe() const = 0;
};

}  // namespace isoline::backends
