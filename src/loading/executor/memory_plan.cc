#include "loading/executor/memory_plan.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "backends/interface/patch_step.h"
#include "base/arithmetic.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/strings.h"
#include "graph/select_early.h"
#include "graph/shard.h"
#include "loading/model/quantization_choice.h"

namespace isoline::loading {
namespace {

using backends::kBlockTokens;

// Lets a prompt whose logprobs are wanted advance at a fair pace however few sequences may run.
constexpr size_t kMinOutputs = 64;
constexpr size_t kMaxBlocks = size_t{1} << 24U;
constexpr size_t kLeastImageTokens = 256;

backends::Capacity step_capacity(const ModelSource& source, const Options& options) {
  // An image that must be whole has to fit beside the sequences that are decoding.
  const size_t image =
      graph::sees_whole_images(source.model.graph) ? source.processor->max_tokens() : 0;
  const size_t tokens =
      std::max(options.step_tokens(), image > 0 ? image + options.max_num_seqs : 0);
  if (graph::is_causal(source.model.graph)) {
    return {.tokens = tokens,
            .outputs = std::min(tokens, image + std::max(options.max_num_seqs, kMinOutputs)),
            .cache_groups = source.model.graph.cache_groups};
  }
  const size_t whole =
      std::max({tokens, options.max_model_len.value_or(source.model.max_positions), kBlockTokens});
  return {.tokens = whole, .outputs = whole, .whole_sequences = true};
}

void add_to(backends::Footprint& total, const backends::Footprint& more, size_t times = 1) {
  total.weights += times * more.weights;
  total.workspace += times * more.workspace;
  total.per_block += times * more.per_block;
  total.on_host += more.on_host;
}

// Of those of `ranks` that the layout has. Each device counts as if it held as much as the fullest.
backends::Footprint footprint_of(const graph::Graph& graph, backends::BackendOptions options,
                                 const graph::Layout& layout, const ShardPlacement& placement) {
  const Range ranks = placement.ranks;
  const backends::Footprint whole = placement.device->footprint(graph, options);
  backends::Footprint total{.state_blocks = whole.state_blocks};
  if (layout.ranks() == 1 && ranks.first == 0) {
    add_to(total, whole, placement.device_count());
    return total;
  }

  options.capacity.state_blocks = whole.state_blocks;
  const graph::Graph planned = graph::select_early(graph);
  std::vector<backends::Footprint> by_device(placement.device_count());
  for (size_t rank = ranks.first; rank < std::min(ranks.end(), layout.ranks()); ++rank) {
    add_to(by_device[rank % by_device.size()],
           placement.device->footprint(graph::shard(planned, layout, rank).graph, options));
  }
  backends::Footprint fullest{.per_block = 1};  // A rank may have no heads.
  for (const backends::Footprint& own : by_device) {
    fullest = {std::max(fullest.weights, own.weights), std::max(fullest.workspace, own.workspace),
               std::max(fullest.per_block, own.per_block), 0, fullest.on_host + own.on_host};
  }
  add_to(total, fullest, by_device.size());
  // The logits pass through the ranks' outboxes to the leader's matrix.
  total.workspace +=
      3 * options.capacity.outputs * graph.values[graph.logits].width * sizeof(float);
  return total;
}

backends::Footprint language_footprint(const graph::Graph& graph, const ModelSource& source,
                                       const Options& options, const ShardPlacement& placement,
                                       const backends::Capacity& capacity) {
  const size_t length = options.max_model_len.value_or(source.model.max_positions);
  return footprint_of(graph, language_options(source, options, capacity, length), placement.layout,
                      placement);
}

backends::Footprint encoder_footprint(const ModelSource& source, const Options& options,
                                      const ShardPlacement& placement,
                                      const backends::Capacity& capacity) {
  const graph::Graph& graph = source.model.encoder->graph;
  backends::Footprint result = footprint_of(graph, encoder_options(source, options, capacity),
                                            placement.encoder_layout(), placement);
  const size_t floats = capacity.tokens * graph::feature_width(graph) +
                        capacity.outputs * graph.values[graph.logits].width;
  result.workspace +=
      capacity.blocks * result.per_block + floats * sizeof(float) + options.media.cache_bytes;
  return result;
}

std::optional<size_t> given_cache_bytes(const MemoryEstimate& estimate, const Options& options) {
  if (!options.num_blocks_override) return options.kv_cache_memory_bytes;
  return estimate.capacity.table_size(*options.num_blocks_override * options.block_size) *
         estimate.footprint.per_block;
}

size_t least_bytes(const MemoryEstimate& estimate, const Options& options) {
  const backends::Footprint& footprint = estimate.footprint;
  return footprint.weights + footprint.workspace +
         given_cache_bytes(estimate, options)
             .value_or(estimate.capacity.blocks_for(2 * kBlockTokens) * footprint.per_block);
}

// In whole blocks of tokens. A sequence of `too_long` does not fit.
size_t longest_sequence(const backends::Capacity& capacity, size_t too_long) {
  size_t fits = 0;
  for (size_t beyond = ceil_div(too_long, kBlockTokens); fits + 1 < beyond;) {
    const size_t middle = std::midpoint(fits, beyond);
    (capacity.blocks_for(middle * kBlockTokens) <= capacity.blocks ? fits : beyond) = middle;
  }
  return fits * kBlockTokens;
}

std::string shortage(const MemoryEstimate& estimate, const Options& options, size_t available) {
  const backends::Footprint& footprint = estimate.footprint;
  const size_t least = least_bytes(estimate, options);
  return fmt::format(
      "not enough memory: {} of weights, {} of working space and {} of cache need {}, and {} is "
      "available",
      format_bytes(footprint.weights), format_bytes(footprint.workspace),
      format_bytes(least - footprint.weights - footprint.workspace), format_bytes(least),
      format_bytes(available));
}

// The fewest layers whose experts must stay on the CPU, if that is enough.
std::optional<size_t> layers_to_move(const ModelSource& source, Options options,
                                     const ShardPlacement& placement, size_t available) {
  const auto is_too_few = [&](size_t layers) {
    options.cpu_moe_layers = layers;
    return least_bytes(MemoryEstimate(source, options, placement), options) > available;
  };
  size_t layers = 0;
  for (const graph::Node& node : source.model.graph.nodes) {
    if (!experts_of(node.op).empty()) layers = node.layer.value_or(0) + 1;
  }
  if (!placement.has_own_gpus() || layers == 0 || is_too_few(layers) ||
      MemoryEstimate(source, options, placement).footprint.on_host > available_memory()) {
    return std::nullopt;
  }
  size_t too_few = 0;
  while (too_few + 1 < layers) {
    const size_t middle = std::midpoint(too_few, layers);
    (is_too_few(middle) ? too_few : layers) = middle;
  }
  return layers;
}

// The most precise quantization that fits, else the largest model that would.
std::string what_would_fit(const ModelSource& source, const Options& options,
                           const ShardPlacement& placement, const MemoryEstimate& estimate,
                           size_t available) {
  if (const std::optional<size_t> layers = layers_to_move(source, options, placement, available)) {
    return fmt::format("with --n-cpu-moe {} it would fit", *layers);
  }
  const graph::Graph& graph = source.model.graph;
  const std::vector<graph::Weight> matrices = graph::matrices_of(graph);
  MemoryEstimate smallest = estimate;
  const bool is_quantized = std::ranges::any_of(
      matrices, [](const graph::Weight& matrix) { return matrix.quantization().has_value(); });
  for (const char* name : {"int8", "int4"}) {
    if (is_quantized) break;
    const auto weights_of = [&](const graph::Graph& each) {
      return language_footprint(each, source, options, placement, estimate.capacity).weights;
    };
    smallest.footprint.weights = estimate.footprint.weights - weights_of(graph) +
                                 weights_of(graph::quantize(graph, *recipe_named(name)));
    if (least_bytes(smallest, options) > available) continue;
    return fmt::format("with --quantization {} it would fit, in {}", name,
                       format_bytes(least_bytes(smallest, options)));
  }
  double parameters = 0;
  for (const graph::Weight& matrix : matrices) {
    parameters += static_cast<double>(matrix.rows() * matrix.columns());
  }
  const double share =
      static_cast<double>(available) / static_cast<double>(least_bytes(smallest, options));
  return fmt::format("it has {:.3g} billion parameters, and about {:.2g} billion would fit {}",
                     parameters / 1e9, parameters * share / 1e9,
                     is_quantized ? "in this format" : "with --quantization int4");
}

}  // namespace

size_t wanted_length(size_t max_positions, const Options& options) {
  const size_t length = options.max_model_len.value_or(max_positions);
  if (length > max_positions &&
      !is_on(environment({"VLLM_ALLOW_LONG_MAX_MODEL_LEN"}).value_or(""))) {
    fail(
        "a length of {} is asked for, but the model has only {} positions; set "
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to go beyond them",
        length, max_positions);
  }
  return length;
}

MemoryEstimate::MemoryEstimate(const ModelSource& source, const Options& options,
                               const ShardPlacement& placement)
    : capacity(step_capacity(source, options)),
      footprint(language_footprint(source.model.graph, source, options, placement, capacity)),
      fills_gpus(placement.has_own_gpus()) {
  capacity.state_blocks = footprint.state_blocks;
  if (source.draft && placement.ranks.first == 0) {
    const graph::Graph& graph = source.draft->graph;
    backends::Footprint own =
        placement.device->footprint(graph, draft_options(*source.draft, capacity));
    own.per_block =
        ceil_div(own.per_block * graph.cache_groups.size(), capacity.cache_groups.size());
    add_to(footprint, own, placement.device_count());
  }
  if (!source.model.encoder) return;
  const size_t available = placement.available_memory();
  backends::Footprint own;
  const size_t per_token = backends::PatchStep::capacity_for(source.model.encoder->graph, 1).tokens;
  const size_t patches = std::min<size_t>(placement.device->traits().largest_image, UINT32_MAX);
  const size_t longest = std::min(options.max_model_len.value_or(source.model.max_positions),
                                  ceil_div(patches, per_token));
  for (size_t tokens = std::min(longest, source.processor->max_tokens());; tokens /= 2) {
    encoder = backends::PatchStep::capacity_for(source.model.encoder->graph, tokens);
    own = encoder_footprint(source, options, placement, encoder);
    const size_t needed = footprint.weights + own.weights + 2 * own.workspace;
    if (needed <= available || tokens / 2 < kLeastImageTokens) break;
  }
  footprint.weights += own.weights;
  footprint.workspace += own.workspace;
}

void check_fits(const ModelSource& source, const Options& options, const ShardPlacement& placement,
                size_t available) {
  const MemoryEstimate estimate(source, options, placement);
  if (const size_t host = available_memory() / placement.neighbours;
      estimate.footprint.on_host > host) {
    fail("not enough memory: the experts on the CPU need {}, and {} is available",
         format_bytes(estimate.footprint.on_host), format_bytes(host));
  }
  if (least_bytes(estimate, options) <= available) return;
  const bool is_the_cache = estimate.footprint.weights + estimate.footprint.workspace < available &&
                            given_cache_bytes(estimate, options);
  const bool expects_machines =
      placement.is_whole() && (options.parallel.names_ray || options.parallel.nodes > 1);
  fail("{}; {}{}", shortage(estimate, options, available),
       is_the_cache ? "ask for a smaller cache"
                    : what_would_fit(source, options, placement, estimate, available),
       expects_machines
           ? "; only this machine is in use, so to use the others run: " + launch_line(options)
           : "");
}

// The other flags are not repeated, since they may hold keys.
std::string launch_line(const Options& options) {
  const ParallelOptions& parallel = options.parallel;
  const size_t tensor = parallel.tensor.value_or(ceil_div(parallel.nodes, parallel.pipeline));
  return fmt::format(
      "mpirun -np {} --hostfile HOSTS --map-by node --bind-to none isoline serve {} "
      "--tensor-parallel-size {}{} [OTHER FLAGS]",
      tensor * parallel.pipeline, options.model, tensor,
      parallel.pipeline > 1 ? fmt::format(" --pipeline-parallel-size {}", parallel.pipeline) : "");
}

MemoryPlan::MemoryPlan(const MemoryEstimate& estimate, size_t max_positions, const Options& options,
                       size_t available)
    : capacity(estimate.capacity),
      footprint(estimate.footprint),
      encoder(estimate.encoder),
      max_model_len(wanted_length(max_positions, options)) {
  if (least_bytes(estimate, options) > available)
    fail("{}", shortage(estimate, options, available));
  const std::optional<size_t> given_cache = given_cache_bytes(estimate, options);

  // With a share of the memory to fill, a tenth is left for requests and replies, or for what a
  // compiler's programs take. A GPU's own kernels take nothing more.
  const size_t spare = available - footprint.weights - footprint.workspace;
  const size_t filled = estimate.fills_gpus ? spare : spare - spare / 10;
  const size_t cache_bytes = given_cache.value_or(options.memory_share() ? filled : spare / 2);
  const size_t blocks_per_sequence = capacity.blocks_for(max_model_len);
  capacity.blocks = std::min(cache_bytes / footprint.per_block, kMaxBlocks);
  // The number is part of an accelerator's programs, so it should not follow every change in the
  // free memory.
  if (options.device_traits().has_static_shapes && !given_cache) {
    const size_t unit = std::max<size_t>(std::bit_floor(capacity.blocks) / 4, 1);
    capacity.blocks -= capacity.blocks % unit;
  }
  // More than the running sequences can fill, with a snapshot or two each and what their windows
  // have passed, would hold only others' prefixes, which takes asking for.
  if (!options.enable_prefix_caching || (!given_cache && !options.memory_share())) {
    const size_t each = options.enable_prefix_caching
                            ? capacity.table_size(max_model_len) + 3 * capacity.state_blocks
                            : blocks_per_sequence;
    capacity.blocks = std::min(capacity.blocks, each * options.max_num_seqs);
  }
  left_over = estimate.fills_gpus
                  ? (available_memory() - std::min(available_memory(), footprint.on_host)) / 2
                  : spare - std::min(spare, capacity.blocks * footprint.per_block);
  if (capacity.blocks >= blocks_per_sequence) return;

  const size_t longest = longest_sequence(capacity, max_model_len);
  const std::string shortfall = fmt::format(
      "a sequence of {} tokens needs {} of cache, and the {} set aside for it holds {} tokens",
      max_model_len, format_bytes(blocks_per_sequence * footprint.per_block),
      format_bytes(cache_bytes), longest);
  if (options.max_model_len || longest == 0) {
    fail("not enough memory: {}; lower --max-model-len or raise --kv-cache-memory-bytes",
         shortfall);
  }
  max_model_len = longest;
  log::warning("{}; that is now the longest sequence", shortfall);
}

}  // namespace isoline::loading
