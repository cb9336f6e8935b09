#pragma once

// Asio is slow to compile, so only http.cc includes this.

#include <array>
#include <boost/asio/dispatch.hpp>
#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <optional>

#include "server/http/transport.h"

namespace isoline::server {

namespace asio = boost::asio;
using boost::system::error_code;
using Socket = asio::generic::stream_protocol::socket;

// The socket's executor must be a strand.
class SocketTransport final : public Transport {
 public:
  SocketTransport(Socket socket, asio::ssl::context* tls)
      : socket_(std::move(socket)),
        strand_(socket_.get_executor()),
        timers_{asio::steady_timer(strand_), asio::steady_timer(strand_)} {
    if (tls != nullptr) tls_.emplace(socket_, *tls);
  }

  void dispatch(std::function<void()> task) override { asio::dispatch(strand_, std::move(task)); }

  void handshake(std::function<void(bool)> done) override {
    if (!tls_) return done(true);
    tls_->async_handshake(asio::ssl::stream_base::server,
                          [done = std::move(done)](error_code error) { done(!error); });
  }

  void read_some(std::span<char> buffer, std::function<void(size_t)> done) override {
    const asio::mutable_buffer room(buffer.data(), buffer.size());
    auto report = [done = std::move(done)](error_code error, size_t bytes) {
      done(error ? 0 : bytes);
    };
    tls_ ? tls_->async_read_some(room, std::move(report))
         : socket_.async_read_some(room, std::move(report));
  }

  void write(std::string_view bytes, std::function<void(bool)> done) override {
    const asio::const_buffer data(bytes.data(), bytes.size());
    auto report = [done = std::move(done)](error_code error, size_t /*bytes*/) { done(!error); };
    tls_ ? asio::async_write(*tls_, data, std::move(report))
         : asio::async_write(socket_, data, std::move(report));
  }

  void end_output(std::function<void()> done) override {
    if (!tls_) {
      ::shutdown(socket_.native_handle(), SHUT_WR);
      return done();
    }
    // The alert is sent without waiting for the client's.
    SSL_set_shutdown(tls_->native_handle(), SSL_RECEIVED_SHUTDOWN);
    tls_->async_shutdown([this, done = std::move(done)](error_code /*error*/) {
      if (socket_.is_open()) ::shutdown(socket_.native_handle(), SHUT_WR);
      done();
    });
    // Else every read would report the end of the input, while the client may still be sending.
    SSL_set_shutdown(tls_->native_handle(), SSL_SENT_SHUTDOWN);
  }

  void close() override {
    error_code ignored;
    std::ignore = socket_.close(ignored);
    for (const Timer timer : {Timer::kRead, Timer::kWrite}) set(timer, {}, nullptr);
  }

  void set(Timer timer, std::chrono::seconds delay, std::function<void()> action) override {
    const auto index = static_cast<size_t>(timer);
    const uint64_t setting = ++settings_[index];
    timers_[index].expires_after(delay);
    if (!action) return;
    // A wait that has already ended cannot be cancelled. The action keeps this object alive.
    timers_[index].async_wait([this, index, setting, action = std::move(action)](error_code) {
      if (settings_[index] == setting) action();
    });
  }

 private:
  Socket socket_;
  asio::any_io_executor strand_;
  std::optional<asio::ssl::stream<Socket&>> tls_;
  std::array<asio::steady_timer, 2> timers_;
  std::array<uint64_t, 2> settings_{};
};

}  // namespace isoline::server
