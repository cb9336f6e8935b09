#include "config/neuron_flags.h"

#include <algorithm>

#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "config/device_flags.h"
#include "config/engine_flags.h"
#include "config/lora_flags.h"
#include "config/neuron_quantization.h"
#include "config/parallel_flags.h"
#include "config/speculation_flags.h"
#include "config/values.h"

namespace isoline::config {
namespace {

constexpr std::array kMootNeuronFlags{
    FlagGroup{"save-sharded-checkpoint skip-sharding skip-warmup hlo-debug",
              "a compiled model always holds its weights, and suits every degree"},
    FlagGroup{"ep-degree= cp-degree= mlp-cp-degree= attention-dp-degree= "
              "sampling-dp-degree= moe-tp-degree= moe-ep-degree= world-size= start-rank-id= "
              "local-ranks-size= vocab-parallel sequence-parallel-enabled flash-decoding-enabled "
              "weight-gather-seq-len-threshold= enable-torch-dist",
              kOneWayToSplit},
    FlagGroup{
        "bucket-n-active-tokens prefix-buckets=... n-active-tokens= n-positions= pad-token-id= "
        "padding-side= ctx-batch-size= apply-seq-ids-mask",
        "prompts are prefilled one by one, and padding never reaches a result"},
    FlagGroup{
        "is-continuous-batching enable-block-kv-layout enable-chunked-prefill async-mode "
        "enable-prefix-caching pa-num-blocks= pa-block-size= max-num-seqs= kv-cache-batch-size= "
        "kv-cache-padding-size= disable-kv-cache-tiling k-cache-transposed "
        "windowed-context-encoding-size=",
        "batching and the cache's layout cannot change a result"},
    FlagGroup{"draft-model-tp-degree= compiled-draft-model-path= spec-batch-size= "
              "enable-fused-speculation",
              "a draft model runs whole, on the CPU, and cannot change a result"},
    FlagGroup{"on-device-sampling output-logits dynamic global-topk=",
              "the sampler runs on the CPU, over the whole vocabulary"},
    FlagGroup{"quantized-mlp-kernel-enabled activation-quantization-type= "
              "rmsnorm-quantize-kernel-enabled",
              "activations keep a finer precision than Neuron's kernels give them"},
    FlagGroup{"rpl-reduce-dtype= cast-type= router-dtype=",
              "sums, routes and norm weights are always float32"},
    FlagGroup{
        "fused-qkv fused-shared-experts top-k-kernel-enabled qkv-kernel-enabled "
        "qkv-nki-kernel-enabled "
        "qkv-cte-nki-kernel-fuse-rope qkv-kernel-nbsd-layout attn-kernel-enabled "
        "no-attn-kernel-enabled strided-context-parallel-kernel-enabled mlp-kernel-enabled "
        "fused-rmsnorm-skip-gamma mlp-kernel-fuse-residual-add qkv-kernel-fuse-residual-add "
        "attn-block-tkg-nki-kernel-enabled attn-block-tkg-nki-kernel-cascaded-attention "
        "attn-block-tkg-nki-kernel-cache-update logical-neuron-cores= logical-nc-config= "
        "cc-pipeline-tiling-factor= enable-spill-reload-dge scratchpad-page-size= "
        "layer-boundary-markers enable-cte-modular-flow enable-output-completion-notifications",
        "it tunes Neuron's kernels"},
};

constexpr std::array kRefusedNeuronFlags{
    FlagGroup{"quantize-clamp-bound=", "activations are never clamped"},
    FlagGroup{"enable-eagle-speculation is-eagle3 enable-eagle-draft-input-norm is-medusa "
              "medusa-speculation-length= num-medusa-heads= medusa-tree-json= token-tree-json=",
              "EAGLE, Medusa and trees of drafts are not implemented"},
    FlagGroup{"capacity-factor=", "dropping tokens would make answers depend on the batch"},
    FlagGroup{"early-expert-affinity-modulation disable-normalize-top-k-affinities router-act-fn=",
              "it changes what the checkpoint means, whose config says how tokens are routed"},
    FlagGroup{"capture-indices=... input-capture-save-dir= input-start-offsets=...",
              "it debugs Neuron's inputs; --report shows the error of each op"},
};

// These exist only as keys of a config.
constexpr std::array kMootNeuronKeys{
    FlagGroup{"buckets= on-cpu", "other settings choose the buckets and the device"},
    FlagGroup{
        "on-device-sampling-config= is-block-kv-layout is-prefix-caching chunked-prefill-config= "
        "attn-tkg-nki-kernel-enabled attn-tkg-builtin-kernel-enabled",
        "it tunes Neuron's runtime"},
};

Flags honoured_keys(loading::Options& options, std::optional<DType>& attention_dtype) {
  const auto set_batch = [&](Text text) {
    options.max_num_seqs = parse_size(text, 1, kMaxSequences);
  };
  const auto set_length = [&](Text text) {
    options.max_model_len = parse_size(text, 2, kMaxLength);
  };
  const auto dtype = [](Text text) { return parse_dtype(replace_all(text, "torch.", "")); };
  return {
      {"--batch-size", "N", "", set_batch},
      {"--max-batch-size", "N", "", set_batch},
      {"--seq-len", "N", "", set_length},
      {"--max-length", "N", "", set_length},
      {"--max-context-length", "N", "",
       [&](Text text) { options.max_prompt_length = parse_size(text, 1, kMaxLength); }},
      {"--torch-dtype", "TYPE", "", [&, dtype](Text text) { options.dtype = dtype(text); }},
      {"--attention-dtype", "TYPE", "", [&, dtype](Text text) { attention_dtype = dtype(text); }},
  };
}

// The encoder has the other settings of the language model.
void apply_vision_keys(const JsonFields& config, backends::DeviceOptions& options) {
  for (const std::string& key : config.keys()) {
    if (key == "enable_bucketing") {
      options.buckets.patches_enabled = config.get(key, true);
    } else if (key == "buckets" && config.has(key)) {
      const Flags flags = bucket_flags(options);
      std::ranges::find(flags, "--vision-buckets", &Flag::names)->set(to_text(*config.find(key)));
    } else {
      note_no_effect("vision_neuron_config." + key, "the language model's settings hold");
    }
  }
}

void apply_keys(const JsonFields& config, const Flags& flags) {
  std::vector<std::string> known;
  for (const Flag& flag : flags) known.push_back(replace_all(flag.name().substr(2), "-", "_"));
  for (const auto& [key, value] : config.json().items()) {
    if (key == "text_neuron_config" || key == "lora_config") {
      apply_keys(config.require<JsonFields>(key), flags);
      continue;
    }
    if (key == "vision_neuron_config") continue;
    const auto found = std::ranges::find(known, key);
    if (found == known.end()) config.reject(key, "is not a setting" + suggestion(key, known));
    const Flag& flag = flags[found - known.begin()];
    if (flag.fate == Flag::Fate::kMoot) {
      note_no_effect("override_neuron_config." + key, flag.help);
    } else if (value == false && flag.unset) {
      flag.unset();
    } else if (!value.is_null() && value != false &&
               (value != 0 || flag.fate == Flag::Fate::kHonoured)) {
      try {
        flag.set(value.is_string() ? value.get<std::string>() : to_text(value));
      } catch (const InputError& error) {
        config.reject(key, error.what());
      }
    }
  }
}

}  // namespace

Flags inert_neuron_flags() {
  return join({expand(kMootNeuronFlags, moot_flag), expand(kRefusedNeuronFlags, refused_flag)});
}

void apply_neuron_config(const JsonFields& config, loading::Options& options) {
  QuantizationFlags quantization;
  std::optional<DType> attention_dtype;
  apply_keys(config,
             join({honoured_keys(options, attention_dtype), quantization.flags(),
                   neuron_lora_flags(options.lora), neuron_parallel_flags(options.parallel),
                   bucket_flags(options.device), neuron_speculation_flags(options.speculation),
                   inert_neuron_flags(), expand(kMootNeuronKeys, moot_flag)}));
  if (const auto encoder = config.get<JsonFields>("vision_neuron_config")) {
    apply_vision_keys(*encoder, options.device);
  }
  quantization.apply(options);
  if (attention_dtype && attention_dtype != options.dtype.value_or(*attention_dtype)) {
    config.reject("attention_dtype", "must be the model's own type");
  }
  if (attention_dtype) options.dtype = attention_dtype;
}

}  // namespace isoline::config
