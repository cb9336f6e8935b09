#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "api/responder.h"
#include "base/cancellation.h"
#include "base/stopwatch.h"
#include "config/http_options.h"

// HTTP/1.1, with nothing of what is served over it.
namespace isoline::server {

inline constexpr size_t kMaxHeaderBytes = size_t{64} << 10U;
inline constexpr size_t kMaxBodyBytes = size_t{32} << 20U;
inline constexpr size_t kMaxBufferedBodyBytes = size_t{512} << 20U;  // Of all connections.
inline constexpr size_t kMaxConnections = 8192;
inline constexpr size_t kMaxIdBytes = 256;  // Every event of a stream repeats it.

struct HttpRequest {
  std::string method;
  std::string path;  // Without the query.
  std::string body;
  std::map<std::string, std::string> headers;  // By their names in lower case.
  std::string id;                              // The client's X-Request-Id, or a random one.
  Cancellation cancellation;                   // Set when the client goes, or the server stops.
  std::string query;
  bool is_late = false;  // Its connection came while the server was draining.

  std::string header(const std::string& name) const {
    const auto found = headers.find(name);
    return found != headers.end() ? found->second : "";
  }
};

// A request and its response, as far as they got.
struct HttpExchange {
  static constexpr int kClientLeft = 499;  // As nginx has it.

  std::string client;
  std::string method;
  std::string path;
  std::string id;
  Stopwatch time;
  int status = kClientLeft;
  size_t request_bytes = 0;
  size_t response_bytes = 0;
  bool is_complete = false;
};

// None of these may throw.
struct HttpService {
  // Runs on a worker thread and may take its time.
  std::function<void(const HttpRequest&, const api::ResponderPtr&)> handle;
  // Answers a request which cannot be read, and of which only a part may be known.
  std::function<void(const HttpRequest&, api::Responder&, int status, const std::string& message)>
      refuse;
  // Sees each request first, on a network thread, and before its body if that is large. Returns
  // whether it has answered.
  std::function<bool(const HttpRequest&, const api::ResponderPtr&)> intercept;
  std::function<void(const HttpExchange&)> on_exchange;  // When it is over, on a network thread.
  std::function<void()> every_ten_seconds;
  std::function<void()> on_stop;  // Once no handler runs any more.
};

class HttpServer {
 public:
  // Claims the address at once, so that a clash is reported before a model is loaded. The server
  // must outlive everything that holds one of its responders.
  explicit HttpServer(config::HttpOptions options);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  std::string url() const;
  bool is_loopback() const;

  // Starts to listen, calls `on_ready`, and serves until SIGINT. SIGTERM first lets the requests in
  // flight finish, for up to HttpOptions::drain or until another signal. Those that are cut short
  // are told so. Meanwhile it still listens, unless a successor wants the address.
  void run(const HttpService& service, const std::function<void()>& on_ready);
  // Has the effect of SIGINT. Any thread may call it.
  void stop();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace isoline::server
