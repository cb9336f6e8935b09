#include "config/fleet_flags.h"

#include "base/environment.h"
#include "base/json.h"
#include "base/strings.h"
#include "config/values.h"

namespace isoline::config {
namespace {

constexpr size_t kMaxOffloadBytes = size_t{1} << 50U;

void read_offloading_connector(const JsonFields& extra, loading::OffloadOptions& offload) {
  offload.host_bytes = extra.get("cpu_bytes_to_use", offload.host_bytes);
  const auto tiers = extra.list<JsonFields>("secondary_tiers");
  if (tiers.size() > 1) extra.reject("secondary_tiers", "may list only one");
  for (const JsonFields& tier : tiers) {
    if (tier.require<std::string>("type") != "fs") tier.reject("type", "must be fs");
    offload.folder = tier.require<std::string>("root_dir");
  }
}

// Any server can prefill or decode, so the role does not matter.
void read_kv_transfer_config(Text text, loading::OffloadOptions& offload) {
  const JsonFields config = JsonFields::parse(text, "has a value that");
  const auto connector = config.get<std::string>("kv_connector", "");
  const JsonFields extra = config.get("kv_connector_extra_config", JsonFields(Json::object(), ""));
  if (connector == "OffloadingConnector") return read_offloading_connector(extra, offload);
  if (const auto folder = extra.get<std::string>("shared_storage_path")) offload.folder = folder;
  if (!offload.folder && !config.json().empty())
    reject(
        "needs --kv-cache-dir: whatever the connector, the cache moves through a folder that the "
        "servers share");
}

void read_kv_events_config(Text text, std::optional<loading::KvEventsOptions>& events) {
  constexpr size_t kMaxBufferSteps = size_t{1} << 24U;
  const JsonFields config = JsonFields::parse(text, "has a value that");
  config.allow_only({"enable_kv_cache_events", "publisher", "endpoint", "replay_endpoint", "topic",
                     "buffer_steps", "hwm", "max_queue_size"});
  const bool publishes = parse_choice<bool>(config.get<std::string>("publisher", "zmq"),
                                            {{"zmq", true}, {"null", false}});
  if (!config.get("enable_kv_cache_events", false) || !publishes) return;
  loading::KvEventsOptions& own = events.emplace();
  own = {config.get<std::string>("endpoint"), config.get<std::string>("replay_endpoint"),
         config.get("topic", own.topic), config.get("buffer_steps", own.buffer_steps),
         config.get("hwm", own.hwm)};
  if (own.buffer_steps > kMaxBufferSteps)
    config.reject("buffer_steps", fmt::format("may be at most {}", kMaxBufferSteps));
}

// vLLM takes "None" for a flag that is not set.
bool is_set(Text text) { return !text.empty() && ascii_lower(text) != "none"; }

}  // namespace

Flags fleet_flags(loading::Options& options) {
  loading::OffloadOptions& offload = options.offload;
  return {
      {"-dp,--data-parallel-size", "N",
       "Replicas that share the requests, each with its own cache (default: 1)",
       [&](Text text) {
         options.parallel.data = parse_size(text, 1, loading::ParallelOptions::kMaxReplicas);
       }},
      {"--kv-cache-dir", "FOLDER",
       "Keep cached prefixes there too, for restarts and for other servers",
       [&](Text text) { offload.folder = text; }},
      {"--kv-cache-dir-size", "BYTES", "The most to keep there (default: 32G)",
       [&](Text text) { offload.folder_bytes = parse_size(text, 1, kMaxOffloadBytes); }},
      {"--kv-offloading-size", "GIB",
       "Keep a GPU's cached prefixes in this much of the host's memory too",
       [&](Text text) {
         const double bytes = is_set(text) ? parse_real(text) * 0x1p30 : 0;
         if (bytes < 0 || bytes > static_cast<double>(kMaxOffloadBytes))
           reject("must be from 0 to {}, not {}", kMaxOffloadBytes >> 30U, text);
         offload.host_bytes = static_cast<size_t>(bytes);
       }},
      {"--kv-transfer-config", "JSON",
       "OffloadingConnector's settings for those two. Any other connector uses --kv-cache-dir",
       [&](Text text) {
         if (is_set(text)) read_kv_transfer_config(text, offload);
       }},
      {"--kv-events-config", "JSON",
       "enable_kv_cache_events, endpoint, replay_endpoint and topic, for a router",
       [&](Text text) {
         if (is_set(text)) read_kv_events_config(text, options.kv_events);
       }},
      switch_flag("--enable-sleep-mode", "Let /sleep free the weights and the cache",
                  options.enable_sleep_mode),
  };
}

Flags monitoring_flags(api::Settings& settings) {
  return {
      {"--disable-uvicorn-access-log", "", "Do not log a line for each request",
       [&](Text) { settings.log_access = false; }},
      {"--uvicorn-log-level", "LEVEL", "Any above info does the same",
       [&](Text text) {
         settings.log_access &= text == "trace" || parse_log_level(text) == log::Level::kInfo;
       }},
      {"--disable-access-log-for-endpoints", "PATH,PATH", "Do not log the requests to these routes",
       [&](Text text) {
         for (const std::string_view path : split(text, ", "))
           settings.unlogged_paths.emplace_back(path);
       }},
      {"--otlp-traces-endpoint", "URL",
       "Send a span for each sequence to this OpenTelemetry collector",
       [&](Text text) { settings.tracing.endpoint = is_set(text) ? text : ""; }},
  };
}

void read_tracing_environment(api::TracingSettings& tracing) {
  if (tracing.endpoint.empty()) return;
  tracing.service_name = environment({"OTEL_SERVICE_NAME"}).value_or(tracing.service_name);
  for (const char* variable :
       {"OTEL_EXPORTER_OTLP_PROTOCOL", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"}) {
    from_variable(variable, [&](Text text) {
      tracing.uses_grpc = parse_choice<bool>(text, {{"grpc", true}, {"http/protobuf", false}});
    });
  }
  const std::string headers =
      environment({"OTEL_EXPORTER_OTLP_TRACES_HEADERS", "OTEL_EXPORTER_OTLP_HEADERS"}).value_or("");
  for (const std::string_view pair : split(headers, ",")) {
    const size_t equals = pair.find('=');
    if (equals == pair.npos) throw UsageError("OTEL_EXPORTER_OTLP_HEADERS must list NAME=VALUE");
    tracing.headers.push_back(fmt::format("{}: {}", trim(pair.substr(0, equals)),
                                          percent_decode(trim(pair.substr(equals + 1)))));
  }
}

}  // namespace isoline::config
