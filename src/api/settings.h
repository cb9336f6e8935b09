#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "text/markers.h"

namespace isoline::api {

struct CorsSettings {
  std::vector<std::string> origins;  // Each list may hold "*".
  std::vector<std::string> methods{"*"};
  std::vector<std::string> headers{"*"};
  bool credentials = false;
};

struct TracingSettings {
  std::string endpoint;              // Empty for no tracing.
  bool uses_grpc = true;             // Else protobuf over HTTP.
  std::vector<std::string> headers;  // As "name: value".
  std::string service_name = "isoline";
};

// Named after the flags that set them.
struct Settings {
  std::vector<std::string> model_names;  // A request may use any, and replies use the first.
  std::optional<std::string> fingerprint;
  bool fingerprint_has_hash = false;  // The engine's then follows that text.
  std::vector<std::string> api_keys;
  bool share_between_keys = false;
  // The server's --host, if listening on loopback is all that guards it.
  std::optional<std::string> local_name;
  std::string root_path;
  CorsSettings cors;

  std::string response_role = "assistant";
  std::string default_chat_template_kwargs = "{}";
  bool trust_request_chat_template = false;
  bool trust_request_mm_kwargs = true;
  std::map<std::string, std::string> reasoning_effort_map;
  bool merge_system_messages = false;
  const text::ReasoningFormat* reasoning_parser = nullptr;
  std::optional<std::string> tool_call_parser;  // Else the chat template tells.
  bool enable_auto_tool_choice = true;
  bool exclude_tools_when_tool_choice_none = false;
  bool strict_tools = false;  // As if every tool were `strict`.
  bool disable_any_whitespace = false;

  size_t max_tokenize_tokens = SIZE_MAX;
  std::optional<size_t> reply_memory_bytes;
  size_t stream_interval = 1;
  bool force_include_usage = false;
  bool return_tokens_as_token_ids = false;
  bool store_responses = false;
  bool dev_mode = false;
  bool update_adapters = false;

  bool log_requests = false;
  bool log_outputs = false;
  size_t max_log_len = SIZE_MAX;
  bool log_stats = true;
  bool log_access = true;
  std::vector<std::string> unlogged_paths;
  TracingSettings tracing;
};

}  // namespace isoline::api
