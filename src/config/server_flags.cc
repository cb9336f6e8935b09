#include "config/server_flags.h"

#include <fmt/format.h>

#include "base/environment.h"
#include "base/json.h"
#include "base/strings.h"
#include "base/version.h"
#include "config/engine_flags.h"
#include "config/fleet_flags.h"
#include "config/media_flags.h"
#include "config/values.h"
#include "config/vllm_flags.h"
#include "text/reply_parser.h"
#include "text/tools/call_format.h"

namespace isoline::config {
namespace {

constexpr size_t kDefaultQueuedRequests = 4096;
constexpr size_t kDefaultQueuedTokens = size_t{1} << 24U;

std::chrono::seconds parse_seconds(Text text, int64_t least) {
  constexpr int64_t kOneDay = 86'400;
  return std::chrono::seconds(parse_integer(text, least, kOneDay));
}

std::vector<std::string> parse_json_list(Text text) {
  Json list = parse_json(text, "has a value that");
  return JsonFields(Json{{"value", std::move(list)}}, "").list<std::string>("value");
}

Flags listener_flags(HttpOptions& http) {
  return {
      restricting({"--host", "HOST",
                   "The address to listen on (default: 127.0.0.1, or with a key 0.0.0.0)",
                   [&](Text text) { http.host = text; }}),
      {"--port", "PORT", "The port to listen on; 0 takes a free one (default: 8000)",
       [&](Text text) { http.port = static_cast<uint16_t>(parse_integer(text, 0, UINT16_MAX)); }},
      restricting({"--uds", "PATH", "Listen on this Unix socket instead",
                   [&](Text text) { http.socket = text; }}),
      restricting({"--ssl-certfile", "FILE", "Serve HTTPS with this certificate chain",
                   [&](Text text) { http.tls.certificate_file = text; }}),
      restricting({"--ssl-keyfile", "FILE", "Its key, if that is in another file",
                   [&](Text text) { http.tls.key_file = text; }}),
      restricting({"--ssl-ca-certs", "FILE", "The authorities for clients' certificates",
                   [&](Text text) { http.tls.ca_file = text; }}),
      restricting({"--ssl-cert-reqs", "N",
                   "A client's certificate: 0 not asked for (default), 1 optional, 2 required",
                   [&](Text text) {
                     http.tls.client_certificate = static_cast<int>(parse_integer(text, 0, 2));
                   }}),
      restricting({"--ssl-ciphers", "LIST", "OpenSSL's cipher list, for TLS 1.2",
                   [&](Text text) { http.tls.ciphers = text; }}),
      {"--http-timeout", "SECONDS",
       "Time for a client to send a header or a body, or to take a write (default: 60)",
       [&](Text text) { http.patience = parse_seconds(text, 1); }},
      {"--sse-keep-alive-interval", "SECONDS",
       "Keep a silent stream alive this often; 0 for never (default: 15)",
       [&](Text text) { http.heartbeat = parse_seconds(text, 0); }},
      {"--shutdown-timeout", "SECONDS",
       "Time that requests get to finish after SIGTERM (default: 30)",
       [&](Text text) { http.drain = parse_seconds(text, 0); }},
  };
}

Flag reply_memory_flag(api::Settings& api) {
  return {"--reply-memory-bytes", "BYTES",
          "Memory for unsent replies (default: half of what the model and its cache leave)",
          [&](Text text) { api.reply_memory_bytes = parse_size(text, 1, size_t{1} << 50U); }};
}

Flags access_flags(api::Settings& api, loading::Options& engine) {
  return {
      restricting({"--api-key", "KEY...", "Require one of these keys (default: VLLM_API_KEY)",
                   [&](Text text) {
                     if (text.empty() || trim(text) != text)
                       reject("must not be empty, nor start or end with a space");
                     api.api_keys.push_back(text);
                   }}),
      switch_flag("--share-between-keys",
                  "Let all keys share cached prefixes, cached images and stored responses",
                  api.share_between_keys),
      {"--root-path", "PREFIX", "What a proxy puts before every route",
       [&](Text text) {
         api.root_path = trim(text, "/").empty() ? "" : "/" + std::string(trim(text, "/"));
       }},
      {"--allowed-origins", "LIST",
       R"(Sites whose pages may call the server, as JSON: '["*"]' (default: none))",
       [&](Text text) { api.cors.origins = parse_json_list(text); }},
      restricting({"--allowed-methods", "LIST", "The methods that they may use (default: all)",
                   [&](Text text) { api.cors.methods = parse_json_list(text); }}),
      restricting({"--allowed-headers", "LIST", "The headers that they may send (default: all)",
                   [&](Text text) { api.cors.headers = parse_json_list(text); }}),
      switch_flag("--allow-credentials", "Let them send cookies", api.cors.credentials),
      {"--max-num-queued-reqs", "N",
       fmt::format(
           "Most sequences waiting or running; more get 503 (default: {} more than --max-num-seqs)",
           kDefaultQueuedRequests),
       [&](Text text) { engine.max_num_queued_reqs = parse_size(text, 0, kMaxLength); }},
      {"--max-num-queued-tokens", "N",
       "Most prompt tokens that await a first reply token (default: 16,777,216)",
       [&](Text text) { engine.max_num_queued_tokens = parse_size(text, 0, size_t{1} << 40U); }},
      reply_memory_flag(api),
      {"--max-tokenize-tokens", "N",
       "Most tokens for /tokenize, /detokenize and count_tokens (default: 2,000,000)",
       [&](Text text) {
         const int64_t limit = parse_integer(text);
         api.max_tokenize_tokens = limit > 0 ? limit : SIZE_MAX;
       }},
  };
}

std::string reasoning_format_names() {
  std::vector<std::string_view> names;
  for (const text::ReasoningFormat& format : text::kReasoningFormats)
    std::ranges::copy(split(format.names, " "), std::back_inserter(names));
  return fmt::format("{}", fmt::join(names, ", "));
}

const text::ReasoningFormat* parse_reasoning_parser(Text name) {
  const text::ReasoningFormat* format = text::find_reasoning_format(name);
  if (format == nullptr && !name.empty())
    reject("must be one of {}, not '{}'", reasoning_format_names(), name);
  return format;
}

void read_structured_outputs_config(Text text, api::Settings& api) {
  const JsonFields config = JsonFields::parse(text, "has a value that");
  config.allow_only({"backend", "disable_fallback", "disable_any_whitespace",
                     "disable_additional_properties", "reasoning_parser", "enable_in_reasoning"});
  if (config.get("enable_in_reasoning", false)) reject("cannot constrain reasoning");
  if (config.has("backend"))
    note_no_effect("--structured-outputs-config.backend", "one engine enforces every constraint");
  api.disable_any_whitespace = config.get("disable_any_whitespace", api.disable_any_whitespace);
  if (const auto parser = config.get<std::string>("reasoning_parser"))
    api.reasoning_parser = parse_reasoning_parser(*parser);
}

std::string call_format_names() {
  std::vector<std::string_view> names;
  for (const text::CallFormat& format : text::kCallFormats)
    std::ranges::copy(split(format.names, " "), std::back_inserter(names));
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return fmt::format("{}", fmt::join(names, ", "));
}

Flags chat_flags(api::Settings& api) {
  return {
      {"--default-chat-template-kwargs", "JSON",
       R"(Variables for the template, such as '{"enable_thinking": false}')",
       [&](Text text) { api.default_chat_template_kwargs = parse_object(text); }},
      switch_flag("--trust-request-chat-template", "Let a request bring its own template",
                  api.trust_request_chat_template),
      switch_flag("--trust-request-mm-kwargs",
                  "Let a request set mm_processor_kwargs and media_io_kwargs (default; "
                  "--no-trust-request-mm-kwargs refuses them)",
                  api.trust_request_mm_kwargs),
      {"--reasoning-effort-map", "JSON",
       R"(The template's names for a request's efforts, such as '{"medium": "low"}')",
       [&](Text text) {
         const JsonFields names = JsonFields::parse(text, "has a value that");
         for (const std::string& effort : names.keys())
           api.reasoning_effort_map[effort] = names.require<std::string>(effort);
       }},
      switch_flag("--merge-system-messages",
                  "Join a conversation's system messages into one, at its start",
                  api.merge_system_messages),
      {"--response-role", "ROLE", "The role of a reply (default: assistant)",
       [&](Text text) { api.response_role = text; }},
      {"--reasoning-parser", "NAME",
       fmt::format("Report reasoning apart from the answer: {}", reasoning_format_names()),
       [&](Text text) { api.reasoning_parser = parse_reasoning_parser(text); }},
      {"--tool-call-parser", "NAME",
       fmt::format("How the model writes calls: {} (default: as its template does)",
                   call_format_names()),
       [&](Text name) {
         if (text::find_call_formats(name).empty())
           reject("must be one of {}, not '{}'", call_format_names(), name);
         api.tool_call_parser = name;
       }},
      switch_flag("--enable-auto-tool-choice",
                  "Let the model choose whether to call a tool (default)",
                  api.enable_auto_tool_choice),
      switch_flag("--exclude-tools-when-tool-choice-none",
                  "Leave tools that may not be called out of the prompt",
                  api.exclude_tools_when_tool_choice_none),
      {"--tool-strict-level", "LEVEL",
       "auto (default), or function or parameter to treat every tool as strict",
       [&](Text text) {
         api.strict_tools =
             parse_choice<bool>(text, {{"auto", false}, {"function", true}, {"parameter", true}});
       }},
      switch_flag("--guided-decoding-disable-any-whitespace", "Write constrained JSON on one line",
                  api.disable_any_whitespace),
      {"--structured-outputs-config", "JSON",
       "disable_any_whitespace and reasoning_parser, as above",
       [&](Text text) { read_structured_outputs_config(text, api); }},
  };
}

Flags reporting_flags(ServeOptions& options) {
  using enum ServeOptions::Fingerprint;
  api::Settings& api = options.api;
  loading::Options& engine = options.engine;
  return {
      {"--served-model-name", "NAME...", "What requests call the model (default: MODEL)",
       [&](Text text) { api.model_names.push_back(text); }},
      {"--max-logprobs", "N", "Most logprobs per token; -1 for no limit (default: 20)",
       [&](Text text) { engine.max_logprobs = parse_integer(text, -1); }},
      {"--logprobs-mode", "MODE",
       "raw_logprobs (default), raw_logits, processed_logprobs or processed_logits",
       [&](Text text) {
         engine.logprobs_mode =
             parse_choice<loading::LogprobsMode>(text, {{"raw_logprobs", {false, false}},
                                                        {"raw_logits", {false, true}},
                                                        {"processed_logprobs", {true, false}},
                                                        {"processed_logits", {true, true}}});
       }},
      switch_flag("--return-tokens-as-token-ids", "Name tokens in logprobs as token_id:N",
                  api.return_tokens_as_token_ids),
      switch_flag("--enable-force-include-usage", "Put usage in every chunk of a stream",
                  api.force_include_usage),
      {"--stream-interval", "N", "Tokens in each event of a stream, after the first (default: 1)",
       [&](Text text) { api.stream_interval = parse_size(text, 1, kMaxLength); }},
      {"--fingerprint-mode", "MODE",
       "system_fingerprint: full (default), hash, custom, or none to skip hashing the weights",
       [&](Text text) {
         options.fingerprint = parse_choice<ServeOptions::Fingerprint>(
             text, {{"full", kFull}, {"hash", kHash}, {"custom", kCustom}, {"none", kNone}});
       }},
      {"--fingerprint-value", "TEXT", "The custom one", [&](Text text) { api.fingerprint = text; }},
      switch_flag("--enable-log-requests", "Log each request, with its prompt", api.log_requests),
      switch_flag("--enable-log-outputs", "Log each reply", api.log_outputs),
      {"--max-log-len", "BYTES", "Cut logged prompts and replies to this",
       [&](Text text) { api.max_log_len = parse_size(text, 0, kMaxLength); }},
      {"--disable-log-stats", "", "Do not log the throughput every ten seconds",
       [&](Text) { api.log_stats = false; }},
  };
}

}  // namespace

Flags ServeOptions::flags() {
  const Flag compile_only = switch_flag(
      "--compile-only", "Stop once the model is compiled and self-checked", engine.compile.only);
  return join({engine_flags(engine),
               {compile_only},
               listener_flags(http),
               access_flags(api, engine),
               chat_flags(api),
               reporting_flags(*this),
               monitoring_flags(api),
               inert_server_flags()});
}

Flags ServeOptions::offline_flags() {
  return join({engine_flags(engine),
               {reply_memory_flag(api)},
               chat_flags(api),
               reporting_flags(*this),
               monitoring_flags(api),
               inert_server_flags()});
}

void ServeOptions::settle() {
  const auto require = [](bool holds, const char* message) {
    if (!holds) throw UsageError(message);
  };
  require_model(engine);
  const TlsOptions& tls = http.tls;
  require(!tls.certificate_file.empty() ||
              (!tls.key_file && !tls.ca_file && !tls.ciphers && tls.client_certificate == 0),
          "the other --ssl flags need --ssl-certfile");
  require(tls.client_certificate == 0 || tls.ca_file, "--ssl-cert-reqs needs --ssl-ca-certs");
  require((fingerprint == Fingerprint::kCustom) == api.fingerprint.has_value(),
          "--fingerprint-mode custom and --fingerprint-value go together");
  api.fingerprint_has_hash = fingerprint == Fingerprint::kFull || fingerprint == Fingerprint::kHash;
  if (api.fingerprint_has_hash)
    api.fingerprint =
        fingerprint == Fingerprint::kFull ? fmt::format("isoline-{}-", version()) : "isoline-";

  if (api.model_names.empty()) api.model_names.push_back(engine.model);
  for (const loading::AdapterSource& adapter : engine.lora.adapters) {
    require(std::ranges::count(api.model_names, adapter.name) == 0,
            "an adapter has a name of the base model");
  }
  if (!engine.max_num_queued_reqs)
    engine.max_num_queued_reqs = engine.max_num_seqs + kDefaultQueuedRequests;
  if (!engine.max_num_queued_tokens) engine.max_num_queued_tokens = kDefaultQueuedTokens;
  read_environment();
  engine.wants_fingerprint = api.fingerprint_has_hash || api.dev_mode;
}

void ServeOptions::settle_access() {
  if (api.api_keys.empty()) {
    refuse_if_empty("VLLM_API_KEY");
    if (const auto key = environment({"VLLM_API_KEY"})) api.api_keys = {std::string(trim(*key))};
  }
  if (!http.host) http.host = environment({"ISOLINE_HOST"});
  if (!http.host && !api.api_keys.empty()) http.host = "0.0.0.0";
}

void ServeOptions::read_environment() {
  api.dev_mode = is_on(environment({"VLLM_SERVER_DEV_MODE"}).value_or(""));
  api.update_adapters =
      is_on(environment({"VLLM_ALLOW_RUNTIME_LORA_UPDATING"}).value_or("")) && engine.lora.enabled;
  api.store_responses = is_on(environment({"VLLM_ENABLE_RESPONSES_API_STORE"}).value_or(""));
  from_variable("VLLM_HTTP_TIMEOUT_KEEP_ALIVE",
                [&](Text text) { http.keep_alive = parse_seconds(text, 1); });
  from_variable("VLLM_CPU_KVCACHE_SPACE", [&](Text gibibytes) {
    if (!engine.kv_cache_memory_bytes && gibibytes != "0")
      engine.kv_cache_memory_bytes = parse_size(gibibytes, 1, 65'536) << 30U;
  });
  read_media_environment(engine.media);
  read_tracing_environment(api.tracing);
  report_inert_variables();
}

}  // namespace isoline::config
