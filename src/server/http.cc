#include "server/http.h"

#include <sys/resource.h>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "server/connection.h"

namespace isoline::server {
namespace {

using asio::ip::tcp;

// They sleep nearly always. There are several so that one large request delays no other.
constexpr size_t kWorkers = 4;

void allow_many_sockets() {
  rlimit files{};
  if (::getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace

struct HttpServer::State {
  asio::io_context network;
  tcp::acceptor acceptor{network};
  asio::steady_timer pause{network};
  asio::thread_pool workers{kWorkers};

  void accept(const HttpService& service) {
    acceptor.async_accept(
        asio::make_strand(network), [&](beast::error_code error, tcp::socket socket) {
          if (error) {
            // Most likely out of descriptors, which trying again at once would not mend.
            pause.expires_after(std::chrono::milliseconds(50));
            pause.async_wait([&](beast::error_code /*error*/) { accept(service); });
            return;
          }
          accept(service);
          std::ignore = socket.set_option(tcp::no_delay(true), error);
          std::make_shared<Connection>(std::move(socket), service, workers)->start();
        });
  }

  // An exception unwinds the handler that holds its connection, and must end nothing more.
  void run_network() {
    while (!network.stopped()) {
      try {
        network.run();
      } catch (const std::exception& error) {
        log::error("dropping a connection: {}", error.what());
      }
    }
  }
};

HttpServer::HttpServer(const std::string& host, uint16_t port) : state_(std::make_unique<State>()) {
  try {
    const auto addresses =
        tcp::resolver(state_->network).resolve(host, std::to_string(port), tcp::resolver::passive);
    // Of a name with both kinds of address, such as localhost, IPv4 is the one every client tries.
    tcp::endpoint endpoint = *addresses.begin();
    for (const tcp::endpoint candidate : addresses) {
      if (candidate.address().is_v4() && !endpoint.address().is_v4()) endpoint = candidate;
    }
    state_->acceptor.open(endpoint.protocol());
    state_->acceptor.set_option(tcp::acceptor::reuse_address(true));
    state_->acceptor.bind(endpoint);
  } catch (const boost::system::system_error& error) {
    fail("cannot listen on {} port {}: {}", host, port, error.code().message());
  }
}

HttpServer::~HttpServer() = default;

std::string HttpServer::url() const {
  const tcp::endpoint endpoint = state_->acceptor.local_endpoint();
  const std::string address = endpoint.address().to_string();
  return fmt::format("http://{}:{}", endpoint.address().is_v6() ? "[" + address + "]" : address,
                     endpoint.port());
}

bool HttpServer::is_loopback() const {
  return state_->acceptor.local_endpoint().address().is_loopback();
}

void HttpServer::run(const HttpService& service, const std::function<void()>& on_ready) {
  allow_many_sockets();
  beast::error_code error;
  if (state_->acceptor.listen(tcp::acceptor::max_listen_connections, error)) {
    fail("cannot listen on {}: {}", url(), error.message());
  }
  asio::signal_set signals(state_->network, SIGINT, SIGTERM);
  signals.async_wait([&](beast::error_code /*error*/, int /*signal*/) { state_->network.stop(); });
  state_->accept(service);
  on_ready();

  // A second thread keeps streams flowing while the first formats a large response.
  std::thread second([&] { state_->run_network(); });
  state_->run_network();
  second.join();
  state_->workers.stop();
  state_->workers.join();
}

}  // namespace isoline::server
