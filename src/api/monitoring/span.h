#pragma once

#include <span>
#include <string>
#include <variant>
#include <vector>

namespace isoline::api {

// Where a request stands in its caller's trace, by the W3C's headers. The ids are bytes.
struct TraceContext {
  // Without a valid `traceparent`, it starts a trace of its own.
  static TraceContext from_headers(const std::string& traceparent, const std::string& tracestate);

  std::string trace_id;
  std::string parent_id;  // Empty for a root.
  std::string state;
  bool is_sampled = true;
};

struct Span {
  using Value = std::variant<std::string, int64_t, double>;

  TraceContext context;
  std::string_view name;
  uint64_t start = 0;  // In nanoseconds of Unix time.
  uint64_t end = 0;
  std::vector<std::pair<std::string_view, Value>> attributes;
  bool has_failed = false;
};

// OTLP's ExportTraceServiceRequest, as protobuf.
std::string encode_spans(std::span<const Span> spans, const std::string& service_name);

}  // namespace isoline::api
