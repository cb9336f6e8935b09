#include "config/parallel_flags.h"

#include "collective/group.h"
#include "config/values.h"

namespace isoline::config {
namespace {

constexpr size_t kMaxTimeoutSeconds = 86'400;

template <typename Degree>
Flag degree_flag(std::string names, std::string help, Degree& degree) {
  return {std::move(names), "N", std::move(help),
          [&degree](Text text) { degree = parse_size(text, 1, collective::kMaxRanks); }};
}

constexpr const char* kTensorHelp =
    "Ranks that share each layer (default: one for each NUMA node, or for each process of a "
    "launcher)";
constexpr const char* kPipelineHelp = "Stages that the layers are dealt out to (default: 1)";

}  // namespace

Flags vllm_parallel_flags(loading::ParallelOptions& options) {
  return {
      degree_flag("-tp,--tensor-parallel-size", kTensorHelp, options.tensor),
      degree_flag("-pp,--pipeline-parallel-size", kPipelineHelp, options.pipeline),
      {"--distributed-executor-backend", "NAME",
       "mp, uni, ray or external_launcher; only mpirun or srun starts other processes",
       [&](Text text) {
         options.names_ray = parse_choice<bool>(
             text, {{"mp", false}, {"uni", false}, {"ray", true}, {"external_launcher", false}});
         note_no_effect("--distributed-executor-backend",
                        "ranks are threads, or the processes "
                        "that mpirun or srun starts");
       }},
      degree_flag("-n,--nnodes", "Without a launcher, more than 1 prints the mpirun line to use",
                  options.nodes),
      {"-r,--node-rank", "N", "Without a launcher, any but 0 stops with that line",
       [&](Text text) { options.is_extra_node |= parse_size(text, 0, collective::kMaxRanks) > 0; }},
      {"--headless", "", "Likewise", [&](Text) { options.is_extra_node = true; }},
      {"--cpu-distributed-timeout-seconds,--distributed-timeout-seconds", "N",
       fmt::format("A process that is silent for this long has failed (default: {})",
                   options.timeout.count()),
       [&](Text text) {
         options.timeout = std::chrono::seconds(parse_size(text, 1, kMaxTimeoutSeconds));
       }},
  };
}

Flags neuron_parallel_flags(loading::ParallelOptions& options) {
  return {degree_flag("--tp-degree", kTensorHelp, options.tensor),
          degree_flag("--pp-degree", kPipelineHelp, options.pipeline)};
}

}  // namespace isoline::config
