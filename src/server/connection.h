#pragma once

// Beast is slow to compile, so only http.cc includes this.

#include <fmt/core.h>
#include <sys/socket.h>

#include <boost/asio/dispatch.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/tcp_stream.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <optional>
#include <utility>

#include "base/log.h"
#include "server/http.h"

namespace isoline::server {

namespace asio = boost::asio;
namespace beast = boost::beast;

// One client's socket: reads a request, lets a worker handle it, writes the response, and starts
// over. All its state is touched on the socket's strand.
class Connection final : public Responder, public std::enable_shared_from_this<Connection> {
 public:
  Connection(asio::ip::tcp::socket socket, const HttpService& service, asio::thread_pool& workers)
      : stream_(std::move(socket)),
        strand_(stream_.get_executor()),
        service_(service),
        workers_(workers) {}

  void start() {
    on_strand([this] { read_header(); });
  }

  void send(int status, std::string json) override {
    on_strand([this, status, json = std::move(json)]() mutable {
      const std::string head = response_head(
          status, fmt::format("Content-Type: application/json\r\nContent-Length: {}", json.size()));
      if (head_only_) json.clear();
      write(std::move(json.insert(0, head)), Then::kFinish);
    });
  }

  void send_event(std::string data) override {
    on_strand([this, event = "data: " + std::move(data) + "\n\n"] {
      if (!std::exchange(streaming_, true)) {
        keep_alive_ = keep_alive_ && chunked_;  // Else only closing can end the stream.
        write(response_head(200, fmt::format("Content-Type: text/event-stream; charset=utf-8\r\n"
                                             "Cache-Control: no-cache{}",
                                             chunked_ ? "\r\nTransfer-Encoding: chunked" : "")),
              Then::kContinue);
      }
      if (queued_.size() > kMaxUnreadBytes) return close();
      write(chunked_ ? fmt::format("{:x}\r\n{}\r\n", event.size(), event) : event, Then::kContinue);
    });
  }

  void end_events() override {
    on_strand([this] { write(chunked_ ? "0\r\n\r\n" : "", Then::kFinish); });
  }

  void on_disconnect(std::function<void()> callback) override {
    on_strand([this, callback = std::move(callback)] {
      if (closed_) return callback();
      on_disconnect_ = callback;
    });
  }

  void post(std::function<void()> task) override { on_strand(std::move(task)); }

 private:
  enum class Then : uint8_t { kContinue, kFinish };

  static constexpr std::chrono::seconds kPatience{60};  // For a header, a body or a write.
  static constexpr std::chrono::seconds kLinger{5};
  static constexpr size_t kMaxUnreadBytes = size_t{64} << 20U;

  void on_strand(std::function<void()> task) {
    asio::dispatch(strand_, [self = shared_from_this(), task = std::move(task)] {
      try {
        task();
      } catch (const std::exception& error) {
        log::error("dropping a connection: {}", error.what());
        self->close();
      }
    });
  }

  auto then(void (Connection::*step)(beast::error_code)) {
    return [self = shared_from_this(), step](beast::error_code error, size_t /*bytes*/ = 0) {
      ((*self).*step)(error);
    };
  }

  void read_header() {
    streaming_ = finished_ = head_only_ = false;
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(kMaxBodyBytes);
    stream_.expires_after(kPatience);
    beast::http::async_read_header(stream_, input_, *parser_, then(&Connection::read_body));
  }

  void read_body(beast::error_code error) {
    if (error) return refuse(error);
    const auto& header = parser_->get();
    if (header.version() >= 11 &&
        beast::iequals(header[beast::http::field::expect], "100-continue")) {
      write("HTTP/1.1 100 Continue\r\n\r\n", Then::kContinue);
    }
    stream_.expires_after(kPatience);
    input_.reserve(kMaxHeaderBytes);  // Beast reads no more at a time than there is room for.
    beast::http::async_read(stream_, input_, *parser_, then(&Connection::hand_over));
  }

  void hand_over(beast::error_code error) {
    if (error) return refuse(error);
    auto message = parser_->release();
    keep_alive_ = message.keep_alive();
    chunked_ = message.version() >= 11;
    head_only_ = message.method() == beast::http::verb::head;
    const std::string target(message.target());
    HttpRequest request{.method = std::string(message.method_string()),
                        .path = target.substr(0, target.find('?')),
                        .content_type = std::string(message[beast::http::field::content_type]),
                        .body = std::move(message.body())};
    asio::post(workers_, [self = shared_from_this(), request = std::move(request)] {
      self->service_.handle(request, self);
    });
    awaiting_response_ = true;
    watch_for_disconnect({});
  }

  void refuse(beast::error_code error) {
    using Fault = beast::http::error;
    const auto reply = [&](int status, const std::string& message) {
      keep_alive_ = false;
      send(status, service_.describe_error(status, message));
    };
    if (error == Fault::body_limit) {
      reply(413, fmt::format("the request body is over the limit of {} bytes", kMaxBodyBytes));
    } else if (error == Fault::header_limit || error == Fault::buffer_overflow) {
      reply(431, fmt::format("the request header is over the limit of {} bytes", kMaxHeaderBytes));
    } else if (error.category() == make_error_code(Fault::bad_method).category() &&
               error != Fault::end_of_stream && error != Fault::partial_message) {
      reply(400, "the request is not valid HTTP: " + error.message());
    } else {
      close();
    }
  }

  // The end of the input lies behind any requests that were sent ahead, so those are taken in, as
  // far as there is room, to be parsed in their turn.
  void watch_for_disconnect(beast::error_code error) {
    if (error || !awaiting_response_ || input_.size() == input_.max_size()) return;
    const asio::mutable_buffer room = input_.prepare(input_.max_size() - input_.size());
    const ssize_t count =
        ::recv(stream_.socket().native_handle(), room.data(), room.size(), MSG_DONTWAIT);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) return close();
    if (count > 0) input_.commit(count);
    stream_.socket().async_wait(asio::socket_base::wait_read,
                                then(&Connection::watch_for_disconnect));
  }

  std::string response_head(int status, const std::string& fields) const {
    const auto reason = beast::http::obsolete_reason(static_cast<beast::http::status>(status));
    return fmt::format("HTTP/1.1 {} {}\r\n{}\r\nConnection: {}\r\n\r\n", status,
                       std::string(reason), fields, keep_alive_ ? "keep-alive" : "close");
  }

  void write(std::string bytes, Then next) {
    if (closed_) return;
    queued_ = queued_.empty() ? std::move(bytes) : std::move(queued_) + bytes;
    finished_ = next == Then::kFinish;
    if (writing_.empty()) flush({});
  }

  void flush(beast::error_code error) {
    if (error || closed_) return close();
    writing_ = std::exchange(queued_, {});
    if (!writing_.empty()) {
      stream_.expires_after(kPatience);
      asio::async_write(stream_, asio::buffer(writing_), then(&Connection::flush));
    } else if (finished_) {
      finish_response();
    }
  }

  void finish_response() {
    awaiting_response_ = false;
    on_disconnect_ = nullptr;
    stream_.cancel();
    if (keep_alive_) return read_header();
    beast::error_code error;
    std::ignore = stream_.socket().shutdown(asio::socket_base::shutdown_send, error);
    stream_.expires_after(kLinger);
    drain(error);
  }

  // Closing with input unread would reset the connection, and the client would lose the response.
  void drain(beast::error_code error) {
    if (error) return close();
    input_.clear();
    stream_.async_read_some(input_.prepare(kMaxHeaderBytes), then(&Connection::drain));
  }

  void close() {
    closed_ = true;
    awaiting_response_ = false;
    stream_.close();
    if (on_disconnect_) std::exchange(on_disconnect_, nullptr)();
  }

  beast::tcp_stream stream_;
  asio::any_io_executor strand_;
  const HttpService& service_;
  asio::thread_pool& workers_;
  // Nothing else bounds a chunk's size line or the trailer, and Beast throws on a longer field.
  beast::flat_buffer input_{kMaxHeaderBytes};
  std::optional<beast::http::request_parser<beast::http::string_body>> parser_;
  std::string writing_;  // In the socket's hands.
  std::string queued_;
  std::function<void()> on_disconnect_;
  bool keep_alive_ = false;
  bool chunked_ = false;
  bool head_only_ = false;
  bool awaiting_response_ = false;
  bool streaming_ = false;
  bool finished_ = false;  // The response's last byte is queued.
  bool closed_ = false;
};

}  // namespace isoline::server
