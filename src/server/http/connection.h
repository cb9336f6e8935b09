#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <mutex>

#include "server/http/http.h"
#include "server/http/request_reader.h"
#include "server/http/transport.h"

namespace isoline::server {

class Connection;

// What the connections of one server share.
struct ConnectionContext {
  config::HttpOptions options;
  const HttpService* service = nullptr;
  std::function<void(std::function<void()>)> run_on_worker;
  std::function<void(std::function<void()>)> run_on_formatter;
  std::function<void(Connection*)> on_closed;
  std::atomic<size_t> buffered_body_bytes = 0;
};

// One client: reads a request, lets a worker handle it, writes the response, and starts over. All
// its state is touched through its transport's callbacks, but for the members that say otherwise.
class Connection final : public api::Responder, public std::enable_shared_from_this<Connection> {
 public:
  Connection(std::unique_ptr<Transport> transport, ConnectionContext& context, std::string client,
             bool is_late)
      : transport_(std::move(transport)),
        context_(context),
        client_(std::move(client)),
        is_late_(is_late),
        draining_(is_late) {}

  bool is_late() const { return is_late_; }  // It came while the server was draining.
  void start();
  // Closes once the request in progress, if there is one, is answered.
  void drain();
  // Likewise, and has that request answered now, with an error.
  void interrupt();

  void add_header(std::string name, std::string value) override;
  void send_as(std::string content_type, int status, std::string body) override;
  void open_events(std::function<void()> on_silence) override;
  void send_named_event(std::string name, std::string data) override;
  void end_events() override;
  void on_interruption(std::function<void(bool)> callback) override;
  void post(std::function<void()> task) override;

 private:
  enum class Phase : uint8_t { kIdle, kHeader, kBody, kAnswering, kLingering, kClosed };

  template <typename... Args>
  auto guarded(void (Connection::*step)(Args...));

  void dispatch(std::function<void()> step);
  using Tasks = std::deque<std::function<void()>>;  // The first is running, or is about to.
  void schedule(const std::shared_ptr<Tasks>& tasks);
  void run_tasks(const std::shared_ptr<Tasks>& tasks);
  void report_interruption();

  void await_request(std::chrono::seconds patience);
  void on_handshake(bool succeeded);
  void read();
  void on_read(size_t bytes);
  void parse();
  void take_head();
  void on_header();
  bool intercept();
  void hand_over();
  void refuse(int status, const std::string& message);
  void time_out();

  std::string response_head(int status, const std::string& fields);
  void end_exchange();
  void write_event(const std::string& event);
  void await_silence();
  void send_heartbeat();
  void write(std::string bytes, bool is_last);
  void flush(bool succeeded);
  void finish_response();
  void close();

  std::unique_ptr<Transport> transport_;
  ConnectionContext& context_;
  const std::string client_;
  const bool is_late_;
  bool draining_;
  Phase phase_ = Phase::kIdle;

  // Any thread touches these.
  Cancellation cancellation_;
  std::mutex tasks_mutex_;
  // Posted tasks hold the connection, so the formatter owns them, and drops them if it has stopped.
  std::weak_ptr<Tasks> tasks_;

  std::array<char, size_t{16} << 10U> received_;
  bool reading_ = false;
  std::string input_;
  std::optional<RequestReader> reader_;
  HttpRequest request_;
  std::optional<HttpExchange> exchange_;
  size_t body_bytes_ = 0;  // This connection's share of the buffered bytes.
  bool intercepted_ = false;

  std::string headers_;
  std::string writing_;  // In the transport's hands.
  std::string queued_;
  std::function<void(bool)> on_interruption_;
  std::function<void()> on_silence_;
  bool keep_alive_ = false;
  bool chunked_ = false;
  bool head_only_ = false;
  bool finished_ = false;  // The response's last byte is queued.
};

}  // namespace isoline::server
