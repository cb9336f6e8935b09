#include "api/monitoring/tracer.h"

#include <curl/curl.h>
#include <endian.h>

#include "base/log.h"
#include "base/strings.h"

namespace isoline::api {
namespace {

constexpr size_t kMaxWaitingSpans = 4096;
constexpr size_t kSpansInBatch = 512;  // So many are sent without waiting for the interval.
constexpr std::chrono::seconds kBatchInterval{1};
constexpr long kExportTimeoutMs = 2000;

uint64_t unix_nanoseconds(Progress::Time time) {
  const auto then = std::chrono::system_clock::now() - (std::chrono::steady_clock::now() - time);
  return std::chrono::nanoseconds(then.time_since_epoch()).count();
}

// gRPC is HTTP/2 with a length before the message, and a status among the trailers.
std::string grpc_url(std::string endpoint) {
  const bool is_secure = endpoint.starts_with("https://");
  if (const size_t scheme = endpoint.find("://"); scheme != endpoint.npos)
    endpoint.erase(0, scheme + 3);
  return fmt::format("{}://{}/opentelemetry.proto.collector.trace.v1.TraceService/Export",
                     is_secure ? "https" : "http", endpoint.substr(0, endpoint.find('/')));
}

std::string grpc_frame(const std::string& message) {
  const uint32_t size = htobe32(static_cast<uint32_t>(message.size()));
  return '\0' + std::string(reinterpret_cast<const char*>(&size), sizeof size) + message;
}

size_t note_grpc_status(char* line, size_t /*unit*/, size_t size, void* status) {
  constexpr std::string_view kName = "grpc-status:";
  if (const std::string_view header(line, size); header.starts_with(kName))
    *static_cast<std::string*>(status) = trim(header.substr(kName.size()));
  return size;
}

size_t discard_body(char* /*bytes*/, size_t /*unit*/, size_t size, void* /*state*/) { return size; }

}  // namespace

Span request_span(TraceContext context, const std::string& id,
                  const loading::SamplingParams& params, size_t n, const Progress& progress) {
  Span span{std::move(context), "llm_request", unix_nanoseconds(progress.arrived),
            unix_nanoseconds(progress.last_update)};
  span.attributes = {
      {"gen_ai.request.id", id},
      {"gen_ai.request.n", static_cast<int64_t>(n)},
      {"gen_ai.request.temperature", params.temperature},
      {"gen_ai.request.top_p", params.top_p},
      {"gen_ai.usage.prompt_tokens", static_cast<int64_t>(progress.prompt_tokens)},
      {"gen_ai.usage.completion_tokens", static_cast<int64_t>(progress.generated)},
      {"gen_ai.latency.time_in_queue", seconds_between(progress.arrived, progress.started)},
      {"gen_ai.latency.time_to_first_token",
       seconds_between(progress.arrived, progress.first_update)},
      {"gen_ai.latency.e2e", seconds_between(progress.arrived, progress.last_update)},
      {"gen_ai.latency.time_in_model_prefill",
       seconds_between(progress.started, progress.first_update)},
      {"gen_ai.latency.time_in_model_decode",
       seconds_between(progress.first_update, progress.last_update)},
      {"gen_ai.latency.time_in_model_inference",
       seconds_between(progress.started, progress.last_update)},
  };
  if (params.max_tokens)
    span.attributes.emplace_back("gen_ai.request.max_tokens",
                                 static_cast<int64_t>(*params.max_tokens));
  return span;
}

Tracer::Tracer(TracingSettings settings)
    : settings_(std::move(settings)),
      thread_([this](const std::stop_token& stop) { send_batches(stop); }) {}

void Tracer::add(Span span) {
  const std::lock_guard lock(mutex_);
  if (span.context.is_sampled && spans_.size() < kMaxWaitingSpans)
    spans_.push_back(std::move(span));
  if (spans_.size() == kSpansInBatch) wake_.notify_one();
}

void Tracer::send_batches(const std::stop_token& stop) {
  bool is_down = false;
  for (bool is_last = false; !is_last;) {
    std::unique_lock lock(mutex_);
    wake_.wait_for(lock, stop, kBatchInterval,
                   [&] { return !is_down && spans_.size() >= kSpansInBatch; });
    is_last = stop.stop_requested();
    const std::vector<Span> spans = std::exchange(spans_, {});
    lock.unlock();
    if (spans.empty() || (is_last && is_down)) continue;
    const std::optional<std::string> failure = send(encode_spans(spans, settings_.service_name));
    if (std::exchange(is_down, failure.has_value()) == failure.has_value()) continue;
    failure ? log::warning("spans are dropped until the collector takes them: {}", *failure)
            : log::info("the collector takes spans again");
  }
}

// Returns why it failed, if it did.
std::optional<std::string> Tracer::send(std::string message) const {
  const bool is_grpc = settings_.uses_grpc;
  if (is_grpc) message = grpc_frame(message);
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(
      curl_slist_append(nullptr, is_grpc ? "content-type: application/grpc"
                                         : "content-type: application/x-protobuf"),
      curl_slist_free_all);
  curl_slist_append(headers.get(), is_grpc ? "te: trailers" : "expect:");
  for (const std::string& header : settings_.headers)
    curl_slist_append(headers.get(), header.c_str());

  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl(curl_easy_init(),
                                                                 curl_easy_cleanup);
  const auto set = [&](CURLoption option, auto value) {
    curl_easy_setopt(curl.get(), option, value);
  };
  std::string grpc_status = "none";
  set(CURLOPT_URL, (is_grpc ? grpc_url(settings_.endpoint) : settings_.endpoint).c_str());
  set(CURLOPT_PROTOCOLS_STR, "http,https");
  set(CURLOPT_HTTP_VERSION, is_grpc ? long{CURL_HTTP_VERSION_2_PRIOR_KNOWLEDGE} : 0L);
  set(CURLOPT_PROXY, "");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_QUICK_EXIT, 1L);
  set(CURLOPT_FAILONERROR, 1L);
  set(CURLOPT_TIMEOUT_MS, kExportTimeoutMs);
  set(CURLOPT_HTTPHEADER, headers.get());
  set(CURLOPT_POSTFIELDSIZE, static_cast<long>(message.size()));
  set(CURLOPT_POSTFIELDS, message.data());
  set(CURLOPT_WRITEFUNCTION, discard_body);
  set(CURLOPT_HEADERFUNCTION, note_grpc_status);
  set(CURLOPT_HEADERDATA, &grpc_status);
  if (const CURLcode result = curl_easy_perform(curl.get()); result != CURLE_OK)
    return curl_easy_strerror(result);
  if (is_grpc && grpc_status != "0") return "its gRPC status is " + grpc_status;
  return std::nullopt;
}

}  // namespace isoline::api
