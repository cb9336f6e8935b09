#include "engine/memory_plan.h"

#include <algorithm>

#include "backends/reference/backend.h"
#include "base/arithmetic.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"
#include "base/memory.h"

namespace isoline::engine {
namespace {

using backends::kBlockTokens;

// Lets a prompt whose logprobs are wanted advance at a fair pace however few sequences may run.
constexpr size_t kMinOutputs = 64;
constexpr size_t kMaxBlocks = size_t{1} << 24U;

size_t wanted_length(size_t max_positions, const Options& options) {
  const size_t length = options.max_model_len.value_or(max_positions);
  if (length > max_positions && environment({"VLLM_ALLOW_LONG_MAX_MODEL_LEN"}) != "1") {
    fail(
        "a length of {} is asked for, but the model has only {} positions; set "
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to go beyond them",
        length, max_positions);
  }
  return length;
}

}  // namespace

backends::cpu::Options cpu_options(const ModelSource& source, const Options& options,
                                   const backends::Capacity& capacity) {
  return {.dtype = source.dtype,
          .capacity = capacity,
          .kernels = backends::cpu::select_kernels(),
          .cache = options.kv_cache_dtype,
          .activation_bits = options.activation_bits};
}

Demand::Demand(const ModelSource& source, const Options& options)
    : capacity{.tokens = options.max_num_batched_tokens,
               .outputs = std::min(options.max_num_batched_tokens,
                                   std::max(options.max_num_seqs, kMinOutputs))},
      footprint(options.device == Device::kReference
                    ? backends::reference::footprint(source.model.graph, capacity)
                    : backends::cpu::footprint(source.model.graph,
                                               cpu_options(source, options, capacity))) {}

MemoryPlan::MemoryPlan(const Demand& demand, size_t max_positions, const Options& options,
                       size_t available)
    : capacity(demand.capacity),
      footprint(demand.footprint),
      max_model_len(wanted_length(max_positions, options)) {
  const size_t fixed = footprint.weights + footprint.workspace;
  std::optional<size_t> given_cache = options.kv_cache_memory_bytes;
  if (options.num_blocks_override) {
    given_cache = ceil_div(*options.num_blocks_override * options.block_size, kBlockTokens) *
                  footprint.per_block;
  }
  const size_t least_cache = given_cache.value_or(2 * footprint.per_block);
  if (fixed + least_cache > available) {
    fail(
        "not enough memory: {} of weights, {} of working space and {} of cache need {}, and {} is "
        "available",
        format_bytes(footprint.weights), format_bytes(footprint.workspace),
        format_bytes(least_cache), format_bytes(fixed + least_cache), format_bytes(available));
  }

  // With a share of the memory to fill, a tenth is left for requests and replies.
  const size_t spare = available - fixed;
  const size_t cache_bytes =
      given_cache.value_or(options.memory_utilization ? spare - spare / 10 : spare / 2);
  const size_t blocks_per_sequence = ceil_div(max_model_len, kBlockTokens);
  capacity.blocks = std::min(cache_bytes / footprint.per_block, kMaxBlocks);
  // More than the running sequences can fill would hold only prefixes, which takes asking for.
  if (!options.enable_prefix_caching || (!given_cache && !options.memory_utilization)) {
    capacity.blocks = std::min(capacity.blocks, blocks_per_sequence * options.max_num_seqs);
  }
  if (capacity.blocks >= blocks_per_sequence) return;

  const std::string shortfall = fmt::format(
      "a sequence of {} tokens needs {} of cache, and the {} set aside for it holds {} tokens",
      max_model_len, format_bytes(blocks_per_sequence * footprint.per_block),
      format_bytes(cache_bytes), capacity.blocks * kBlockTokens);
  if (options.max_model_len || capacity.blocks == 0) {
    fail("not enough memory: {}; lower --max-model-len or raise --kv-cache-memory-bytes",
         shortfall);
  }
  max_model_len = capacity.blocks * kBlockTokens;
  log::warning("{}; that is now the longest sequence", shortfall);
}

}  // namespace isoline::engine
