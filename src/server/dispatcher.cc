#include "server/dispatcher.h"

#include <fmt/format.h>

#include <algorithm>

#include "api/failure.h"
#include "api/requests/media_parts.h"
#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/task_queue.h"
#include "server/access.h"
#include "server/access_log.h"
#include "server/routes.h"

namespace isoline::server {
namespace {

constexpr size_t kMediaWorkers = 4;
constexpr size_t kMaxWaitingForMedia = 128;
constexpr size_t kMaxMediaBodyBytes = size_t{512} << 20U;  // Of those that wait or are read.

// What stands for {id} in the route's path, if `path` is the route's.
std::optional<std::string> match(std::string_view pattern, std::string_view path) {
  constexpr std::string_view kHole = "{id}";
  const size_t hole = pattern.find(kHole);
  if (hole == pattern.npos) return pattern == path ? std::optional<std::string>("") : std::nullopt;
  const std::string_view after = pattern.substr(hole + kHole.size());
  if (path.size() <= hole + after.size() || !path.starts_with(pattern.substr(0, hole)) ||
      !path.ends_with(after)) {
    return std::nullopt;
  }
  const std::string id(path.substr(hole, path.size() - hole - after.size()));
  const bool is_whole = id.find('/') == id.npos || pattern.starts_with("/v1/models/");
  return is_whole ? std::optional(percent_decode(id)) : std::nullopt;
}

bool is_json(const HttpRequest& request) {
  const std::string given = request.header("content-type");
  return trim(ascii_lower(given.substr(0, given.find(';')))) == "application/json";
}

JsonFields read_body(const HttpRequest& request) {
  // This also keeps a web page from posting a form here on its visitor's behalf.
  if (!is_json(request)) reject("the Content-Type must be application/json");
  return {parse_json(request.body, "the request body", {.max_values = api::kMaxRequestValues}), ""};
}

// As with a body, so that a web page cannot make its visitor pause the server.
void check_not_a_form(const HttpRequest& request) {
  if (request.method == "POST" && request.headers.contains("origin") && !is_json(request))
    reject("from a web page, the Content-Type must be application/json");
}

std::optional<size_t> wanted_replica(const HttpRequest& request, size_t replicas) {
  const std::string text = request.header("x-data-parallel-rank");
  const std::optional<size_t> replica = parse_number<size_t>(text);
  if (!text.empty() && replica.value_or(replicas) >= replicas)
    reject("X-data-parallel-rank must be from 0 to {}", replicas - 1);
  return replica;
}

class Dispatcher {
 public:
  Dispatcher(engine::EngineGroup& engine, api::Settings settings)
      : service_{engine, std::move(settings)},
        routes_(routes_of(service_.settings)),
        keys_(service_.settings) {}

  // Answers what needs no worker, and refuses what can be refused without reading a body.
  bool intercept(const HttpRequest& request, const api::ResponderPtr& responder) {
    bool answered = true;
    reporting_errors(request, *responder, [&] {
      check_host(service_.settings, request);
      if (apply_cors(service_.settings.cors, request, *responder)) return;
      const Route& route = find_route(request, *responder);
      if (route.access == Route::Access::kKeyed && !keys_.admit(request)) {
        responder->add_header("WWW-Authenticate", "Bearer");
        throw api::StatusError(401, "Unauthorized");
      }
      if (request.is_late && route.path != "/metrics" && route.path != "/load")
        throw api::StatusError(503, std::string(api::kShuttingDown));
      if (route.cost == Route::Cost::kModel) service_.engine.check_room(1);
      if (route.cost == Route::Cost::kQuick) return run(route, request, responder);
      answered = false;
    });
    return answered;
  }

  void handle(const HttpRequest& request, const api::ResponderPtr& responder) {
    reporting_errors(request, *responder,
                     [&] { run(find_route(request, *responder), request, responder); });
  }

  void send_error(const HttpRequest& request, api::Responder& responder, int status,
                  const std::string& message, const std::string& field = {}) const {
    if (path_of(request.path).starts_with("/v1/messages"))
      return responder.send(status, api::anthropic_error_body(status, message));
    responder.send(status, status == 401 ? to_text({{"error", message}})
                                         : api::error_body(status, message, field));
  }

  void report(const HttpExchange& exchange) {
    const std::string_view path = path_of(exchange.path);
    const auto route = std::ranges::find_if(
        routes_, [&](const Route& each) { return match(each.path, path).has_value(); });
    report_exchange(exchange, route != routes_.end() ? &*route : nullptr, service_);
  }

  void stop() { media_workers_.stop(); }

  void log_activity() {
    if (service_.settings.log_stats) service_.metrics.log_activity();
  }

 private:
  // A proxy may or may not have taken off its prefix.
  std::string_view path_of(std::string_view path) const {
    const std::string& root = service_.settings.root_path;
    const bool has_slash = path.size() > root.size() + 1 && path.ends_with('/');
    return path.substr(0, path.size() - (has_slash ? 1 : 0))
        .substr(path.starts_with(root + "/") ? root.size() : 0);
  }

  const Route& find_route(const HttpRequest& request, api::Responder& responder) const {
    std::vector<std::string_view> methods;
    for (const Route& route : routes_) {
      if (!match(route.path, path_of(request.path))) continue;
      if (route.method == (request.method == "HEAD" ? "GET" : request.method)) return route;
      methods.push_back(route.method);
    }
    if (methods.empty()) throw api::StatusError(404, "there is no such route");
    responder.add_header("Allow", fmt::format("{}", fmt::join(methods, ", ")));
    throw api::StatusError(405,
                           fmt::format("this route takes {} requests", fmt::join(methods, " or ")));
  }

  void run(const Route& route, const HttpRequest& request, const api::ResponderPtr& responder) {
    const auto arrived = std::chrono::steady_clock::now();
    if (route.body.empty() && route.access == Route::Access::kKeyed) check_not_a_form(request);
    const JsonFields body =
        route.body.empty() ? JsonFields(Json::object(), "") : read_body(request);
    const std::vector<std::string>& names = service_.settings.model_names;
    const auto model = body.get<std::string>("model", "");
    const engine::AdapterPtr adapter = service_.engine.adapters().find(model);
    if (!adapter && !model.empty() && std::ranges::count(names, model) == 0) {
      throw api::StatusError(404, fmt::format("The model `{:.200}` does not exist.", model),
                             "model");
    }
    const auto own_id = body.get<std::string>("request_id", request.id);
    if (own_id.size() > kMaxIdBytes)
      body.reject("request_id", fmt::format("is longer than {} bytes", kMaxIdBytes));
    const api::Call call{
        .service = service_,
        .responder = responder,
        .body = body,
        .tenant = keys_.admit(request).value_or(0),
        .id = request.headers.contains("x-request-id") ? request.id : own_id,
        .resource = *match(route.path, path_of(request.path)),
        .model = adapter ? model : names.front(),
        .arrived = arrived,
        .adapter = adapter,
        .query = request.query,
        .replica = wanted_replica(request, service_.engine.replicas()),
        .trace = service_.tracer ? api::TraceContext::from_headers(request.header("traceparent"),
                                                                   request.header("tracestate"))
                                 : api::TraceContext()};
    if (!service_.engine.model().source().model.encoder || !api::mentions_media(body.json())) {
      return route.handle(call);
    }
    const auto lease = std::make_shared<api::MemoryBudget::Lease>(media_bodies_);
    if (!lease->cover(request.body.size())) {
      throw engine::Overloaded(fmt::format(
          "the queue is full: requests of {} bytes in all may wait for their media to be read",
          media_bodies_.limit()));
    }
    const auto task = [this, &route, call, lease,
                       brief = HttpRequest{.path = request.path,
                                           .id = request.id,
                                           .cancellation = request.cancellation}] {
      reporting_errors(brief, *call.responder, [&] { route.handle(call); });
    };
    if (!media_workers_.try_post(task)) {
      throw engine::Overloaded(fmt::format(
          "the queue is full: {} requests wait for their media to be read", kMaxWaitingForMedia));
    }
  }

  void reporting_errors(const HttpRequest& request, api::Responder& responder,
                        const std::function<void()>& action) {
    try {
      const CancellationScope scope(request.cancellation);
      throw_if_cancelled();
      action();
    } catch (const engine::Overloaded& error) {
      service_.metrics.record_rejection();
      responder.add_header("Retry-After", "1");
      send_error(request, responder, 503, error.what());
    } catch (...) {
      const api::StatusError error = api::explain_exception(request.id);
      send_error(request, responder, error.status(), error.what(), error.field());
    }
  }

  api::Service service_;
  std::vector<Route> routes_;
  ApiKeys keys_;
  api::MemoryBudget media_bodies_{kMaxMediaBodyBytes};
  // Fetching and decoding can take long, and must not use up the workers that text needs.
  TaskQueue media_workers_{kMediaWorkers, kMaxWaitingForMedia};
};

}  // namespace

HttpService make_dispatcher(engine::EngineGroup& engine, api::Settings settings) {
  const auto dispatcher = std::make_shared<Dispatcher>(engine, std::move(settings));
  const auto refuse = [dispatcher](const HttpRequest& request, api::Responder& responder,
                                   int status, const std::string& message) {
    dispatcher->send_error(request, responder, status, message);
  };
  return {.handle = std::bind_front(&Dispatcher::handle, dispatcher),
          .refuse = refuse,
          .intercept = std::bind_front(&Dispatcher::intercept, dispatcher),
          .on_exchange = std::bind_front(&Dispatcher::report, dispatcher),
          .every_ten_seconds = std::bind_front(&Dispatcher::log_activity, dispatcher),
          .on_stop = std::bind_front(&Dispatcher::stop, dispatcher)};
}

}  // namespace isoline::server
