#include "cli/flags/vllm_flags.h"

#include <unistd.h>

#include <algorithm>

#include "base/log.h"
#include "base/strings.h"
#include "cli/flags/engine_flags.h"
#include "cli/flags/values.h"

namespace isoline::cli {
namespace {

constexpr const char* kOneEngine = "a server has one engine, which batches all requests";

constexpr std::array kMootInEngine{
    FlagGroup{"code-revision=", "code in a checkpoint is never run"},
    FlagGroup{"-ep,enable-expert-parallel -dcp,decode-context-parallel-size= "
              "-pcp,prefill-context-parallel-size= disable-custom-all-reduce all2all-backend= "
              "enable-eplb eplb-config={} enable-dbo",
              kOneWayToSplit},
    FlagGroup{"master-addr= master-port= ray-workers-use-nsight",
              "Open MPI connects the processes"},
    FlagGroup{"numa-bind", "ranks are always bound to NUMA nodes"},
    FlagGroup{"-dpl,data-parallel-size-local= -dpb,data-parallel-backend=", kOneEngine},
    FlagGroup{
        "enforce-eager -O,-cc,compilation-config={} optimization-level= performance-mode= "
        "attention-backend= -ac,attention-config={} kernel-config={} moe-backend= linear-backend= "
        "cudagraph-capture-sizes=... cuda-graph-sizes=... max-cudagraph-capture-size= "
        "max-seq-len-to-capture= enable-flashinfer-autotune disable-cascade-attn device-ids= "
        "model-impl= use-fp64-gumbel",
        "it tunes GPU kernels and their compilation"},
    FlagGroup{"swap-space= cpu-offload-gb= kv-offloading-size= kv-offloading-backend= "
              "enable-cumem-allocator",
              "everything is in main memory already"},
    FlagGroup{
        "enable-chunked-prefill async-scheduling long-prefill-token-threshold= "
        "max-num-partial-prefills= "
        "max-long-partial-prefills= num-scheduler-steps= use-v2-block-manager preemption-mode= "
        "disable-hybrid-kv-cache-manager disable-async-output-proc",
        "prompts are always cut into chunks, and scheduling cannot change a result"},
    FlagGroup{"mamba-cache-dtype= mamba-ssm-cache-dtype= mamba-block-size= mamba-cache-mode= "
              "mamba-backend= mamba-ssu-algorithm= mamba-prefill-backend= gdn-prefill-backend= "
              "enable-mamba-shared-prefix-checkpoint enable-mamba-cache-stochastic-rounding "
              "mamba-cache-philox-rounds=",
              "recurrent state is always float32, and snapshots of it need no setting"},
    FlagGroup{"kv-sharing-fast-prefill", "no supported model has such layers"},
    FlagGroup{"prefix-caching-hash-algo=", "cached blocks are always keyed by SHA-256"},
    FlagGroup{"mm-processor-cache-type= mm-encoder-tp-mode= mm-encoder-attn-backend= "
              "skip-mm-profiling disable-chunked-mm-input disable-mm-preprocessor-cache",
              "how pictures are encoded, cached and chunked cannot change a result"},
    FlagGroup{"interleave-mm-strings", "pictures always keep their places in a message"},
    FlagGroup{"model-loader-extra-config={} max-parallel-loading-workers= "
              "use-tqdm-on-load ignore-patterns=... allow-deprecated-quantization",
              "it tunes vLLM's loader"},
    FlagGroup{"guided-decoding-backend= guided-decoding-disable-fallback "
              "guided-decoding-disable-additional-properties",
              "one engine enforces every constraint"},
};

constexpr std::array kRefusedInEngine{
    FlagGroup{"-dpa,data-parallel-address= -dpp,data-parallel-rpc-port= "
              "-dpn,data-parallel-rank= "
              "-dpr,data-parallel-start-rank= kv-transfer-config={} kv-events-config={}",
              kOneEngine},
    FlagGroup{"logits-processors=... worker-cls= worker-extension-cls= scheduler-cls= "
              "io-processor-plugin=",
              "no Python is run"},
    FlagGroup{"calculate-kv-scales", "scales from the first batch would make answers depend on it"},
    FlagGroup{"disable-sliding-window", "it changes what the checkpoint means; use --hf-overrides"},
    FlagGroup{"video-pruning-rate=", "every token of a video is kept"},
    FlagGroup{"quantization-config={}", "--quantization has no settings"},
    FlagGroup{"reasoning-config={}", "reasoning has no budget, and its markers are fixed"},
    FlagGroup{"hf-config-path=", "use --hf-overrides to change the config"},
    FlagGroup{"enable-prompt-embeds enable-mm-embeds", "a prompt is a text or token ids"},
    FlagGroup{"enable-sleep-mode", "there is no GPU memory to free"},
};

constexpr std::array kMootInServer{
    FlagGroup{"enable-prompt-tokens-details enable-request-id-headers enable-server-load-tracking",
              "it is always on"},
    FlagGroup{"uvicorn-log-level= disable-uvicorn-access-log disable-access-log-for-endpoints= "
              "disable-log-requests "
              "log-error-stack enable-log-deltas",
              "requests are logged only with --enable-log-requests"},
    FlagGroup{"disable-fastapi-docs enable-offline-docs -asc,api-server-count= "
              "disable-frontend-multiprocessing "
              "h11-max-incomplete-event-size= h11-max-header-count= renderer-num-workers=",
              "it tunes vLLM's Python server"},
    FlagGroup{"chat-template-content-format=",
              "a template is given a message as one string, or as parts if it has pictures"},
    FlagGroup{"enable-reasoning", "--reasoning-parser turns it on"},
    FlagGroup{"show-hidden-metrics-for-version=", "no metric is hidden"},
};

constexpr std::array kRefusedInServer{
    FlagGroup{"middleware= tool-parser-plugin= reasoning-parser-plugin=", "no Python is run"},
    FlagGroup{"tool-server=", "the server runs no tools"},
    FlagGroup{"otlp-traces-endpoint= collect-detailed-traces= profiler-config={}",
              "there is no tracing; see /metrics"},
    FlagGroup{"enable-ssl-refresh", "a new certificate takes a restart"},
    FlagGroup{"grpc-port=", "only HTTP is served"},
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
  const auto is_degree = [](Text text) { parse_size(text, 1, kMaxThreads); };
  const auto is_hugging_face = [](Text text) {
    parse_choice<bool>(text, {{"auto", true}, {"hf", true}, {"slow", true}});
  };
  const Flags checked{
      moot_within("-dp,--data-parallel-size", kOneEngine, is_degree),
      moot_within("--tokenizer-mode", "only Hugging Face's files are read", is_hugging_face),
      moot_within("--config-format", "only Hugging Face's files are read", is_hugging_face),
  };
  return join({checked, expand(kMootInEngine, moot_flag), expand(kRefusedInEngine, refused_flag)});
}

Flags inert_server_flags() {
  return join({expand(kMootInServer, moot_flag), expand(kRefusedInServer, refused_flag)});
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
  constexpr std::array kFamilies{"VLLM_", "CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME",
                                 "PYTORCH_CUDA_ALLOC_CONF", "NEURON_"};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    const std::string_view name = setting.substr(0, setting.find('='));
    const auto is_of = [&](const char* family) { return name.starts_with(family); };
    if (std::ranges::none_of(kFamilies, is_of) || std::ranges::count(kHonoured, name) > 0) continue;
    if (name == "VLLM_USE_MODELSCOPE" &&
        is_on(name.size() < setting.size() ? setting.substr(name.size() + 1) : "")) {
      fail("VLLM_USE_MODELSCOPE is refused: models come from a folder or the Hugging Face hub");
    }
    if (name.starts_with("NEURON_") || name == "CUDA_VISIBLE_DEVICES") {
      log::info("{} is left to an accelerator's plug-in, and has no effect on the CPU", name);
      continue;
    }
    log::info("{} has no effect: {}", name,
              name == "VLLM_BATCH_INVARIANT"
                  ? "answers never depend on the batch"
                  : "it is for a part of vLLM or its hardware that is not here");
  }
}

}  // namespace isoline::cli
