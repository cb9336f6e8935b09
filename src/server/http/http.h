#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/cancellation.h"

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

  std::string header(const std::string& name) const {
    const auto found = headers.find(name);
    return found != headers.end() ? found->second : "";
  }
};

// The way back to the client of one request. Any thread may call it and no call blocks. Once the
// client has gone, calls do nothing.
class Responder {
 public:
  Responder() = default;
  Responder(const Responder&) = delete;
  Responder& operator=(const Responder&) = delete;
  virtual ~Responder() = default;

  virtual void add_header(std::string name, std::string value) = 0;

  // Either a whole response...
  virtual void send_as(std::string content_type, int status, std::string body) = 0;
  void send(int status, std::string json) { send_as("application/json", status, std::move(json)); }
  // ...or a stream of server-sent events, which opens with the first one or the first heartbeat.
  virtual void expect_events() = 0;
  virtual void send_named_event(std::string name, std::string data) = 0;
  void send_event(std::string data) { send_named_event("", std::move(data)); }
  virtual void end_events() = 0;
  // Once it has said no, no heartbeat opens a stream, so a whole response may follow.
  virtual bool is_streaming() = 0;

  // Is posted if the client goes, or the server stops while it still waits, before the response is
  // complete. That may have happened already.
  virtual void on_interruption(std::function<void(bool client_waits)> callback) = 0;
  // One responder's tasks run one at a time, in order, on threads that do no I/O.
  virtual void post(std::function<void()> task) = 0;
};
using ResponderPtr = std::shared_ptr<Responder>;

// None of these may throw.
struct HttpService {
  // Runs on a worker thread and may take its time.
  std::function<void(const HttpRequest&, const ResponderPtr&)> handle;
  // Answers a request which cannot be read, and of which only a part may be known.
  std::function<void(const HttpRequest&, Responder&, int status, const std::string& message)>
      refuse;
  // Sees each request first, on a network thread, and before its body if that is large. Returns
  // whether it has answered.
  std::function<bool(const HttpRequest&, const ResponderPtr&)> intercept;
  std::function<void()> every_ten_seconds;
  std::function<void()> on_stop;  // Once no handler runs any more.
};

struct TlsOptions {
  std::string certificate_file;         // Empty for plain HTTP.
  std::optional<std::string> key_file;  // Else it is in the certificate's file.
  std::optional<std::string> ca_file;   // For clients' certificates.
  std::optional<std::string> ciphers;
  int client_certificate = 0;  // As in Python's ssl: not asked for, optional, required.
};

struct HttpOptions {
  std::optional<std::string> host;    // Else loopback.
  uint16_t port = 8000;               // 0 takes any free one.
  std::optional<std::string> socket;  // A Unix socket, in place of those two.
  TlsOptions tls;
  std::chrono::seconds patience{60};    // For a header, a body or a write.
  std::chrono::seconds keep_alive{60};  // For the next request.
  std::chrono::seconds heartbeat{0};    // Between comments on a silent stream; 0 for none.
  std::chrono::seconds drain{30};
};

class HttpServer {
 public:
  // Claims the address at once, so that a clash is reported before a model is loaded. The server
  // must outlive everything that holds one of its responders.
  explicit HttpServer(HttpOptions options);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  std::string url() const;
  bool is_loopback() const;

  // Starts to listen, calls `on_ready`, and serves until SIGINT. SIGTERM first lets the requests in
  // flight finish, for up to HttpOptions::drain or until another signal. Those that are cut short
  // are told so.
  void run(const HttpService& service, const std::function<void()>& on_ready);
  // Has the effect of SIGINT. Any thread may call it.
  void stop();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Sixteen random bytes.
std::string random_hex();

}  // namespace isoline::server
