#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

// HTTP/1.1, with nothing of what is served over it.
namespace isoline::server {

inline constexpr size_t kMaxHeaderBytes = size_t{64} << 10U;
inline constexpr size_t kMaxBodyBytes = size_t{32} << 20U;

struct HttpRequest {
  std::string method;
  std::string path;  // Without the query.
  std::string content_type;
  std::string body;
};

// The way back to the client of one request. Any thread may call it and no call blocks. Once the
// client has gone, calls do nothing.
class Responder {
 public:
  Responder() = default;
  Responder(const Responder&) = delete;
  Responder& operator=(const Responder&) = delete;
  virtual ~Responder() = default;

  // Either a whole response...
  virtual void send(int status, std::string json) = 0;
  // ...or a stream of server-sent events, which the first one opens.
  virtual void send_event(std::string data) = 0;
  virtual void end_events() = 0;

  // Called if the client goes before the response is complete, or has gone already.
  virtual void on_disconnect(std::function<void()> callback) = 0;
  // Runs the task on a network thread. One responder's tasks run one at a time, in order.
  virtual void post(std::function<void()> task) = 0;
};

struct HttpService {
  // Runs on a worker thread and may take its time. It must not throw.
  std::function<void(const HttpRequest&, const std::shared_ptr<Responder>&)> handle;
  // The body that refuses a request which cannot be read.
  std::function<std::string(int status, const std::string& message)> describe_error;
};

class HttpServer {
 public:
  // Claims the port at once, so that a clash is reported before a model is loaded. Port 0 takes any
  // free one. The server must outlive everything that holds one of its responders.
  HttpServer(const std::string& host, uint16_t port);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  std::string url() const;
  bool is_loopback() const;

  // Starts to listen, calls `on_ready`, and serves until SIGINT or SIGTERM.
  void run(const HttpService& service, const std::function<void()>& on_ready);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace isoline::server
