#include "loading/model/identity.h"

#include <fmt/format.h>

#include "backends/interface/quant_blocks.h"
#include "base/json.h"
#include "base/version.h"
#include "checkpoint/content_digest.h"
#include "loading/model/backend_options.h"
#include "loading/model/checkpoints.h"
#include "loading/model/quantization_choice.h"

namespace isoline::loading {
namespace {

// Enough to tell checkpoints apart that are not meant to be the same.
std::string glance_at_weights(const checkpoint::Checkpoint& stored) {
  if (const auto known = stored.known_identity()) return *known;
  return short_hex(checkpoint::sampled_digest(stored.tensors()));
}

std::string describe_buckets(const Options& options) {
  if (!options.device_traits().has_static_shapes) return "";
  return fmt::format("{} {}", make_device(options.device)->settings(),
                     options.max_prompt_length.value_or(0));
}

// How many groups of experts give other bits for being on the CPU. Integer sums are exact anywhere.
size_t count_moved_experts(const ModelSource& source, const Options& options) {
  const backends::BackendOptions backend = language_options(source, options, {}, 0);
  const auto has_floats = [&](const graph::Node& expert) {
    const auto& format = graph::matrix_of(expert)->quantization();
    return options.lora.enabled || !format || !backends::quantizes_activations(format->code);
  };
  return std::ranges::count_if(source.model.graph.nodes, [&](const graph::Node& node) {
    return backend.keeps_on_host(node) && std::ranges::any_of(experts_of(node.op), has_floats);
  });
}

// The config, without what says only where it came from.
std::string meaning_of_config(const ModelSource& source) {
  nlohmann::json config = source.config.json();  // This kind sorts its keys.
  for (const char* label : {"_name_or_path", "transformers_version"}) config.erase(label);
  return config.dump();
}

}  // namespace

bool is_dummy(const ModelSource& source) {
  return source.checkpoint->known_identity() == kDummyIdentity;
}

std::string identify_weights(const ModelSource& source, ThreadPool& pool) {
  if (const auto known = source.checkpoint->known_identity()) return *known;
  return short_hex(checkpoint::ContentDigest(source.checkpoint->tensors()).finish(pool));
}

std::vector<Trait> traits_of(const ModelSource& source, const Options& options,
                             const backends::Device& device) {
  const std::string arithmetic = device.rounding({source.dtype}).arithmetic;
  const auto number = [](std::optional<size_t> value) {
    return value ? std::to_string(*value) : "auto";
  };
  const auto flag = [](bool is_on) { return is_on ? "on" : "off"; };
  Hasher formats;
  for (const graph::Weight& matrix : graph::matrices_of(source.model.graph)) {
    formats.add(matrix.format());
  }
  return {
      {"their config", short_hex(Hasher().add(meaning_of_config(source)).finish())},
      {"their checkpoint's tensors", glance_at_weights(*source.checkpoint)},
      {"their quantization", short_hex(formats.finish())},
      {"--dtype", std::string(name_of(source.dtype))},
      {"--kv-cache-dtype", std::string(name_of(options.kv_cache_dtype.value_or(source.dtype)))},
      {"the use of the cache's scales", flag(options.stored_cache_scales)},
      {"--activation-bits", number(options.activation_bits)},
      {"--runner", source.pooling ? "pooling" : "generate"},
      {"--pipeline-parallel-size", number(options.parallel.pipeline)},
      {"--max-model-len", number(options.max_model_len)},
      {"--max-num-seqs", number(options.max_num_seqs)},
      {"--max-num-batched-tokens", number(options.step_tokens())},
      {"speculation by mtp", flag(source.model.mtp_head.has_value())},
      {"--disable-hybrid-kv-cache-manager", flag(options.disable_hybrid_kv_cache_manager)},
      {"--enable-lora", flag(options.lora.enabled)},
      {"--device", std::string(options.device_traits().name)},
      {"their numerics", arithmetic.empty() ? "portable" : arithmetic},
      {"--n-cpu-moe", number(options.cpu_moe_layers)},
      {"their buckets", describe_buckets(options)},
  };
}

Digest fingerprint_of(const ModelSource& source, const Options& options,
                      const backends::Rounding& rounding, const backends::Device& device,
                      ThreadPool& pool) {
  Hasher hasher;
  hasher.add(version()).add(meaning_of_config(source));
  hasher.add(device.identity() + rounding.arithmetic);
  const bool can_move = !rounding.arithmetic.empty() && !device.traits().uses_host_memory;
  const size_t moved = can_move ? count_moved_experts(source, options) : 0;
  if (moved > 0) hasher.add(fmt::format("{} on the CPU", moved));
  if (source.model.uses_long_context) hasher.add("long_factor");
  hasher.add(fmt::format("{} {} {} {} {}", name_of(rounding.operands), name_of(rounding.cache),
                         rounding.terms, options.stored_cache_scales, source.pooling.has_value()));
  for (const graph::Weight& matrix : graph::matrices_of(source.model.graph)) {
    const bool is_rounded = rounding.weights && !matrix.quantization();
    hasher.add(is_rounded ? std::string(name_of(*rounding.weights)) : matrix.format());
  }
  const artifact::Origin origin = source.compiled ? source.compiled->origin : artifact::Origin{};
  hasher.add(source.quantized_at_load ? quantization_asked(options) : origin.quantization);
  // Another release may have quantized otherwise, and rounded weights are not the checkpoint's.
  if (!origin.quantization.empty() && source.compiled->release != version()) {
    hasher.add(source.compiled->release);
  }
  if (origin.rounded && (source.quantized_at_load || !rounding.weights)) hasher.add("rounded");
  if (source.processor) {
    hasher.add(fmt::format("{} {}", options.media.processor_kwargs, options.media.io_kwargs));
    for (const std::string& line : source.processor->identity()) hasher.add(line);
  }
  return hasher.add(identify_weights(source, pool)).finish();
}

}  // namespace isoline::loading
