#include "config/vllm_flags.h"

#include <unistd.h>

#include <algorithm>

#include "base/log.h"
#include "base/strings.h"
#include "config/engine_flags.h"
#include "config/values.h"

namespace isoline::config {
namespace {

constexpr const char* kLocalReplicas =
    "a server's replicas are its own threads; across machines, run several servers behind a router";

constexpr std::array kMootInEngine{
    FlagGroup{"code-revision=", "code in a checkpoint is never run"},
    FlagGroup{"-ep,enable-expert-parallel -dcp,decode-context-parallel-size= "
              "-pcp,prefill-context-parallel-size= disable-custom-all-reduce all2all-backend= "
              "enable-eplb eplb-config={} enable-dbo dcp-comm-backend= dcp-q-replicate "
              "dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size= enable-hc-sp "
              "enable-batch-sharded-sampling enable-ep-weight-filter all2all-timeout-seconds= "
              "ubatch-size= dbo-decode-token-threshold= dbo-prefill-token-threshold= "
              "dbo-schedule= expert-placement-strategy= pp-microbatch-min-tokens=",
              kOneWayToSplit},
    FlagGroup{"master-addr= master-port= ray-workers-use-nsight enable-shm-tensor-arena",
              "Open MPI connects the processes"},
    FlagGroup{"numa-bind numa-bind-nodes=... numa-bind-cpus=...",
              "ranks are always bound to NUMA nodes, among the cores that taskset leaves them"},
    FlagGroup{"-dpl,data-parallel-size-local= -dpb,data-parallel-backend= "
              "data-parallel-coordinator-startup-timeout-seconds= dp-sync-interval= "
              "disable-nccl-for-dp-synchronization elastic-ep-max-dp-size= "
              "fault-tolerance-config={} aggregate-engine-logging max-num-inflight-kv-loads= "
              "max-async-kv-loads-per-step= enable-prefill-hold prefill-hold-ttft-weight= "
              "prefill-hold-max-wait=",
              kLocalReplicas},
    FlagGroup{
        "enforce-eager -O,-cc,compilation-config={} optimization-level= performance-mode= "
        "attention-backend= -ac,attention-config={} kernel-config={} moe-backend= linear-backend= "
        "cudagraph-capture-sizes=... cuda-graph-sizes=... max-cudagraph-capture-size= "
        "max-seq-len-to-capture= enable-flashinfer-autotune disable-cascade-attn "
        "model-impl= use-fp64-gumbel ir-op-priority={} monokernel sparse-indexer-topk-backend= "
        "jit-monitor-mode= jit-monitor-verbose cudagraph-metrics enable-layerwise-nvtx-tracing "
        "enable-extensible-kv-cache",
        "it tunes vLLM's kernels and their compilation"},
    FlagGroup{"kv-offloading-backend=", "prefixes are offloaded in one way"},
    FlagGroup{"swap-space= cpu-offload-gb= "
              "enable-cumem-allocator offload-backend= cpu-offload-params=... offload-group-size= "
              "offload-num-in-group= offload-prefetch-step= offload-params=...",
              "the weights and running sequences stay on the device that runs the model"},
    FlagGroup{
        "enable-chunked-prefill max-num-partial-prefills= "
        "max-long-partial-prefills= num-scheduler-steps= use-v2-block-manager preemption-mode= "
        "disable-async-output-proc "
        "long-prefill-token-threshold-adaptive scheduler-reserve-full-isl watermark= "
        "prefill-schedule-interval= cache-aware-admission-window= "
        "cache-aware-admission-threshold= async-scheduling-depth= max-num-scheduled-tokens= "
        "max-num-active-seqs=",
        "prompts are always cut into chunks, and scheduling cannot change a result"},
    FlagGroup{"mamba-cache-dtype= mamba-ssm-cache-dtype= mamba-block-size= mamba-cache-mode= "
              "mamba-backend= mamba-ssu-algorithm= mamba-prefill-backend= gdn-prefill-backend= "
              "enable-mamba-shared-prefix-checkpoint enable-mamba-cache-stochastic-rounding "
              "mamba-cache-philox-rounds= use-replayssm replayssm-buffer-len= "
              "prefix-cache-retention-interval=",
              "recurrent state is always float32, and snapshots of it need no setting"},
    FlagGroup{"kv-sharing-fast-prefill swa-bounded-replay engram-config={} kda-prefill-backend= "
              "kda-decode-backend=",
              "they tune how vLLM runs such layers"},
    FlagGroup{"prefix-match-unit=", "prefixes are reused in multiples of --block-size"},
    FlagGroup{"prefix-caching-hash-algo=", "cached blocks are always keyed by SHA-256"},
    FlagGroup{"mm-processor-cache-type= mm-encoder-tp-mode= mm-encoder-attn-backend= "
              "skip-mm-profiling disable-chunked-mm-input disable-mm-preprocessor-cache "
              "mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name= mm-tensor-ipc= "
              "mm-processor-device= mm-ipc-gpu-memory-gb= mm-device-do-normalize "
              "encoder-cache-size= mm-hasher-algorithm=",
              "how images are encoded, cached and chunked cannot change a result"},
    FlagGroup{"interleave-mm-strings", "images always keep their places in a message"},
    FlagGroup{"model-loader-extra-config={} max-parallel-loading-workers= "
              "use-tqdm-on-load ignore-patterns=... allow-deprecated-quantization "
              "safetensors-prefetch-num-threads= safetensors-prefetch-block-size= "
              "release-weight-page-cache pt-load-map-location={} shuffle-safetensors-files",
              "it tunes vLLM's loader"},
    FlagGroup{"guided-decoding-backend= guided-decoding-disable-fallback "
              "guided-decoding-disable-additional-properties",
              "one engine enforces every constraint"},
    FlagGroup{"sleep-mode-backend= sleep-mode-offload-cudagraph "
              "sleep-preserve-parameter-names=... enable-nccl-comm-suspend",
              "sleep frees everything, and waking loads it again"},
    FlagGroup{"video-pruning-method= "
              "mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path= "
              "mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-every-wrap",
              "it only tunes a feature that is refused"},
    FlagGroup{"fail-on-environ-validation", "variables that have no effect are logged"},
};

constexpr std::array kRefusedInEngine{
    FlagGroup{"-dpa,data-parallel-address= -dpp,data-parallel-rpc-port= "
              "-dpn,data-parallel-rank= "
              "-dpr,data-parallel-start-rank= "
              "-dph,data-parallel-hybrid-lb -dpe,data-parallel-external-lb "
              "-dpm,data-parallel-multi-port-external-lb enable-elastic-ep enable-fault-tolerance "
              "headless-client-handshake-address= ec-transfer-config={} ec-events-config={} "
              "mm-encoder-only",
              kLocalReplicas},
    FlagGroup{"logits-processors=... worker-cls= worker-extension-cls= scheduler-cls= "
              "io-processor-plugin= model-class-overrides={} ec-manager-config={}",
              "no Python is run"},
    FlagGroup{"calculate-kv-scales", "scales from the first batch would make answers depend on it"},
    FlagGroup{"disable-sliding-window", "it changes what the checkpoint means; use --hf-overrides"},
    FlagGroup{"video-pruning-rate=", "every token of a video is kept"},
    FlagGroup{"quantization-config={}", "--quantization has no settings"},
    FlagGroup{"reasoning-config={}",
              "reasoning's markers are fixed, and a thinking budget needs no config"},
    FlagGroup{"hf-config-path=", "use --hf-overrides to change the config"},
    FlagGroup{"enable-prompt-embeds enable-mm-embeds", "a prompt is a text or token ids"},
    FlagGroup{"checkpoint-prepare-on-startup", "a process is never checkpointed"},
    FlagGroup{"enable-return-routed-experts aux-output-config={} return-sampling-mask",
              "a reply holds no routing or sampling masks"},
    FlagGroup{"enable-trace-replay", "a request cannot dictate its tokens"},
    FlagGroup{"watermark-config={}", "text is never watermarked"},
    FlagGroup{"-dc,diffusion-config={}", "no supported model generates by diffusion"},
    FlagGroup{"weight-transfer-config={} model-share-config={}",
              "weights come only from files; see /update_weights"},
    FlagGroup{"kv-cache-dtype-skip-layers=...", "every layer has the same --kv-cache-dtype"},
    FlagGroup{"mm-encoder-attn-dtype=", "the vision tower's attention is never quantized"},
    FlagGroup{"masked-token-ids=...", "ban tokens in a request, with logit_bias or bad_words"},
};

constexpr std::array kMootInServer{
    FlagGroup{"enable-prompt-tokens-details enable-request-id-headers enable-server-load-tracking "
              "enable-tokenizer-info-endpoint enable-scale-out",
              "it is always on"},
    FlagGroup{"disable-log-requests log-error-stack enable-log-deltas",
              "prompts are logged only with --enable-log-requests"},
    FlagGroup{"collect-detailed-traces=", "a span always has all its attributes"},
    FlagGroup{"disable-fastapi-docs enable-offline-docs -asc,api-server-count= "
              "disable-frontend-multiprocessing "
              "h11-max-incomplete-event-size= h11-max-header-count= renderer-num-workers= "
              "endpoint-plugin-stop-timeout=",
              "it tunes vLLM's Python server"},
    FlagGroup{"chat-template-content-format=",
              "a template is given a message as one string, or as parts if it has images"},
    FlagGroup{"enable-reasoning", "--reasoning-parser turns it on"},
    FlagGroup{"show-hidden-metrics-for-version=", "no metric is hidden"},
    FlagGroup{"data-parallel-supervisor-port= dp-supervisor-probe-interval-s= "
              "dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold=",
              kLocalReplicas},
    FlagGroup{"cohere-is-reasoning-model cohere-format= enable-flash-late-interaction",
              "it tunes a route that is not served"},
    FlagGroup{"kv-cache-metrics kv-cache-metrics-sample= enable-mfu-metrics "
              "custom-histogram-buckets={}",
              "/metrics has a fixed set of metrics and buckets"},
    FlagGroup{"enable-logging-iteration-details watchdog-config={}",
              "the log has no more detail; see --log-level"},
};

constexpr std::array kRefusedInServer{
    FlagGroup{"middleware= tool-parser-plugin= reasoning-parser-plugin=", "no Python is run"},
    FlagGroup{"tool-server=", "the server runs no tools"},
    FlagGroup{"profiler-config={}", "there is no profiler; see isoline bench --profile"},
    FlagGroup{"enable-ssl-refresh", "a new certificate takes a restart"},
    FlagGroup{"grpc grpc-port=", "only HTTP is served"},
    FlagGroup{"tokens-only mm-tensor-refs-config={} enable-prompt-token-ids",
              "/inference/v1/generate is always served, and takes only tokens"},
    FlagGroup{"enable-per-request-metrics per-request-spec-decode-metrics=",
              "a reply carries no metrics; see /metrics"},
};

// Moot, once its value is known to be harmless.
Flag moot_within(Text names, Text reason, const std::function<void(Text)>& check) {
  Flag flag = moot_flag(names, "VALUE", reason);
  flag.set = [check, say = flag.set](Text text) {
    check(text);
    say(text);
  };
  return flag;
}

}  // namespace

Flags inert_engine_flags() {
  const auto is_hugging_face = [](Text text) {
    parse_choice<bool>(text, {{"auto", true}, {"hf", true}, {"slow", true}});
  };
  const Flags checked{
      moot_within("--tokenizer-mode", "only Hugging Face's files and GGUF are read",
                  is_hugging_face),
      moot_within("--config-format", "only Hugging Face's files and GGUF are read",
                  is_hugging_face),
  };
  return join({checked, expand(kMootInEngine, moot_flag), expand(kRefusedInEngine, refused_flag)});
}

Flags inert_server_flags() {
  const auto is_off = [](Text text) { parse_choice<bool>(text, {{"auto", true}, {"none", true}}); };
  const Flag effort = moot_within("--anthropic-disabled-thinking-effort",
                                  "disabled thinking always sets enable_thinking to false", is_off);
  return join({{effort}, expand(kMootInServer, moot_flag), expand(kRefusedInServer, refused_flag)});
}

void report_inert_variables() {
  constexpr std::array kHonoured{"VLLM_API_KEY",
                                 "VLLM_LOGGING_LEVEL",
                                 "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
                                 "VLLM_SERVER_DEV_MODE",
                                 "VLLM_ENABLE_RESPONSES_API_STORE",
                                 "VLLM_HTTP_TIMEOUT_KEEP_ALIVE",
                                 "VLLM_CPU_KVCACHE_SPACE",
                                 "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
                                 "VLLM_IMAGE_FETCH_TIMEOUT",
                                 "VLLM_VIDEO_FETCH_TIMEOUT",
                                 "VLLM_MEDIA_URL_ALLOW_REDIRECTS",
                                 "NEURON_COMPILED_ARTIFACTS"};
  constexpr std::array kFamilies{"VLLM_", "NCCL_SOCKET_IFNAME", "PYTORCH_CUDA_ALLOC_CONF",
                                 "NEURON_"};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    const std::string_view name = setting.substr(0, setting.find('='));
    const auto is_of = [&](const char* family) { return name.starts_with(family); };
    if (std::ranges::none_of(kFamilies, is_of) || std::ranges::count(kHonoured, name) > 0) continue;
    if (name == "VLLM_USE_MODELSCOPE" &&
        is_on(name.size() < setting.size() ? setting.substr(name.size() + 1) : "")) {
      fail("VLLM_USE_MODELSCOPE is refused: models come from a folder or the Hugging Face hub");
    }
    if (name.starts_with("NEURON_")) {
      note_no_effect(std::string(name), "only an accelerator's plug-in reads it");
      continue;
    }
    note_no_effect(std::string(name),
                   name == "VLLM_BATCH_INVARIANT"
                       ? "answers never depend on the batch"
                       : "it is for a part of vLLM or its hardware that is not here");
  }
  log_settings_without_effect();
}

}  // namespace isoline::config
