#include "api/monitoring/span.h"

#include <charconv>
#include <protozero/pbf_writer.hpp>

#include "base/overloaded.h"
#include "base/strings.h"
#include "text/unicode.h"

namespace isoline::api {
namespace {

using protozero::pbf_writer;

// Empty unless it is so many bytes in hexadecimal, and not all zero.
std::string id_from(std::string_view hex, size_t size) {
  if (hex.size() != 2 * size || hex.find_first_not_of("0123456789abcdef") != hex.npos ||
      hex.find_first_not_of('0') == hex.npos)
    return "";
  std::string bytes;
  for (; !hex.empty(); hex.remove_prefix(2)) {
    uint8_t byte = 0;
    std::from_chars(hex.begin(), hex.begin() + 2, byte, 16);
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

// The numbers below are those of the fields in opentelemetry-proto's common.proto and trace.proto.
void write_attribute(pbf_writer pair, std::string_view key, const Span::Value& value) {
  pair.add_string(1, key.data(), key.size());
  pbf_writer any(pair, 2);
  std::visit(
      Overloaded{[&](const std::string& text) { any.add_string(1, text::repair_utf8(text)); },
                 [&](int64_t number) { any.add_int64(3, number); },
                 [&](double number) { any.add_double(4, number); }},
      value);
}

void write_span(pbf_writer out, const Span& span) {
  constexpr int32_t kServerKind = 2;
  constexpr int32_t kErrorStatus = 2;
  out.add_bytes(1, span.context.trace_id);
  out.add_bytes(2, id_from(random_hex(), 16).substr(0, 8));
  out.add_string(3, text::repair_utf8(span.context.state));
  out.add_bytes(4, span.context.parent_id);
  out.add_string(5, span.name.data(), span.name.size());
  out.add_enum(6, kServerKind);
  out.add_fixed64(7, span.start);
  out.add_fixed64(8, span.end);
  for (const auto& [key, value] : span.attributes) write_attribute({out, 9}, key, value);
  if (span.has_failed) pbf_writer(out, 15).add_enum(3, kErrorStatus);
}

}  // namespace

TraceContext TraceContext::from_headers(const std::string& traceparent,
                                        const std::string& tracestate) {
  constexpr size_t kMaxStateBytes = 512;
  const std::vector<std::string_view> fields = split(traceparent, "-");
  if (fields.size() >= 4 && fields[0].size() == 2 && fields[0] != "ff" && fields[3].size() == 2) {
    const std::string flags = id_from(fields[3], 1);
    TraceContext context{id_from(fields[1], 16), id_from(fields[2], 8),
                         tracestate.size() <= kMaxStateBytes ? tracestate : "",
                         !flags.empty() && flags[0] % 2 != 0};
    if (!context.trace_id.empty() && !context.parent_id.empty()) return context;
  }
  return {id_from(random_hex(), 16)};
}

std::string encode_spans(std::span<const Span> spans, const std::string& service_name) {
  std::string bytes;
  {
    pbf_writer request(bytes);
    pbf_writer resource_spans(request, 1);
    {
      pbf_writer resource(resource_spans, 1);
      write_attribute({resource, 1}, "service.name", service_name);
    }
    pbf_writer scope_spans(resource_spans, 2);
    pbf_writer(scope_spans, 1).add_string(1, "isoline");
    for (const Span& span : spans) write_span({scope_spans, 2}, span);
  }
  return bytes;
}

}  // namespace isoline::api
