#include "server/http/http.h"

#include <poll.h>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/thread_pool.hpp>
#include <filesystem>
#include <shared_mutex>
#include <thread>

#include "base/digest.h"
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "server/http/connection.h"
#include "server/http/socket_transport.h"

namespace isoline::server {
namespace {

using asio::ip::tcp;
using Protocol = asio::generic::stream_protocol;

// They sleep nearly always. There are several so that one large request delays no other.
constexpr size_t kWorkers = 8;
constexpr size_t kFormatters = 8;
// For clients to take the errors of the requests that are cut short.
constexpr std::chrono::seconds kLastWords{1};

asio::ssl::context tls_context(const config::TlsOptions& options) {
  using Context = asio::ssl::context;
  Context context(Context::tls_server);
  const auto load = [](const std::string& path, const auto& use) {
    const std::string pem = read_text_file(path);
    try {
      use(asio::buffer(pem));
    } catch (const boost::system::system_error& error) {
      fail("cannot use {} for TLS: {}", path, error.code().message());
    }
  };
  // Else OpenSSL would ask at the terminal.
  context.set_password_callback([](size_t /*size*/, auto /*purpose*/) { return std::string(); });
  load(options.certificate_file, [&](auto pem) { context.use_certificate_chain(pem); });
  const std::string key_file = options.key_file.value_or(options.certificate_file);
  load(key_file, [&](auto pem) { context.use_private_key(pem, Context::pem); });
  if (options.ca_file)
    load(*options.ca_file, [&](auto pem) { context.add_certificate_authority(pem); });

  SSL_CTX* native = context.native_handle();
  if (SSL_CTX_check_private_key(native) != 1) fail("{} is not the certificate's key", key_file);
  if (options.ciphers && SSL_CTX_set_cipher_list(native, options.ciphers->c_str()) != 1) {
    fail("--ssl-ciphers names no cipher that OpenSSL knows");
  }
  SSL_CTX_set_min_proto_version(native, TLS1_2_VERSION);
  // A client that resumes a session is refused if its certificate is wanted and this is not set.
  SSL_CTX_set_session_id_context(native, reinterpret_cast<const unsigned char*>("isoline"), 7);
  constexpr std::array kModes{SSL_VERIFY_NONE, SSL_VERIFY_PEER,
                              SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT};
  context.set_verify_mode(kModes.at(options.client_certificate));
  return context;
}

// A server that drains listens here too, and gives up its address when a successor calls. Abstract
// names have the scope that ports have, and go with their process.
Protocol::endpoint succession_endpoint(const std::string& address) {
  return asio::local::stream_protocol::endpoint(
      '\0' + ("isoline-draining-" + short_hex(Hasher().add(address).finish())));
}

std::string name_of_client(const Socket& socket) {
  error_code error;
  const Protocol::endpoint remote = socket.remote_endpoint(error);
  tcp::endpoint client;
  if (error || remote.protocol().family() == AF_UNIX) return "-";
  std::memcpy(client.data(), remote.data(), std::min(remote.size(), client.capacity()));
  return client.address().to_string();
}

}  // namespace

struct HttpServer::State {
  ConnectionContext context;
  std::optional<asio::ssl::context> tls;
  asio::io_context network;
  // Everything below is touched on this strand.
  asio::any_io_executor control = asio::make_strand(network);
  asio::basic_socket_acceptor<Protocol> acceptor{control};
  asio::basic_socket_acceptor<Protocol> succession{control};
  std::optional<tcp::endpoint> address;
  std::map<Connection*, std::weak_ptr<Connection>> connections;
  size_t awaited = 0;  // Those that came before the drain.
  asio::steady_timer pause{control};
  asio::steady_timer ticker{control};
  asio::signal_set signals{control};
  bool draining = false;
  bool interrupted = false;
  asio::thread_pool workers{kWorkers};
  // The engine posts until it has wound down, which is after the formatters have gone.
  std::shared_mutex formatters_mutex;
  std::unique_ptr<asio::thread_pool> formatters = std::make_unique<asio::thread_pool>(kFormatters);

  void bind_port(const std::string& host, uint16_t port) {
    const auto addresses =
        tcp::resolver(network).resolve(host, std::to_string(port), tcp::resolver::passive);
    // Of a name with both kinds of address, such as localhost, IPv4 is the one every client tries.
    address = *addresses.begin();
    for (const tcp::endpoint candidate : addresses) {
      if (candidate.address().is_v4() && !address->address().is_v4()) address = candidate;
    }
    acceptor.open(Protocol::endpoint(*address).protocol());
    acceptor.set_option(asio::socket_base::reuse_address(true));
    acceptor.bind(*address);
    const Protocol::endpoint bound = acceptor.local_endpoint();
    std::memcpy(address->data(), bound.data(), bound.size());
  }

  void bind_socket(const std::string& path) {
    const Protocol::endpoint endpoint = asio::local::stream_protocol::endpoint(path);
    // One that nothing listens on was left by a server that was killed.
    error_code error;
    if (std::filesystem::is_socket(path) &&
        Socket(network).connect(endpoint, error) == asio::error::connection_refused) {
      std::filesystem::remove(path);
    }
    acceptor.open(endpoint.protocol());
    acceptor.bind(endpoint);
    acceptor.listen();  // Else it would look abandoned while the model loads.
  }

  std::string succession_name(uint16_t port) const {
    const std::optional<std::string>& path = context.options.socket;
    return path ? std::filesystem::absolute(*path).lexically_normal().string()
                : std::to_string(port);
  }

  // The predecessor hangs up once it has let go of the address.
  void dismiss_predecessor() {
    constexpr int kPatienceMs = 2000;
    Socket call(network);
    call.open(succession_endpoint("").protocol());
    call.native_non_blocking(true);
    const Protocol::endpoint endpoint = succession_endpoint(succession_name(context.options.port));
    if (::connect(call.native_handle(), endpoint.data(), static_cast<socklen_t>(endpoint.size())) !=
        0)
      return;
    pollfd hang_up{call.native_handle(), POLLIN};
    ::poll(&hang_up, 1, kPatienceMs);
  }

  void await_successor() {
    try {
      succession = {control, succession_endpoint(succession_name(address ? address->port() : 0))};
      succession.async_accept([this](error_code /*error*/, Socket /*call*/) { stop_listening(); });
    } catch (const boost::system::system_error&) {  // A server on another interface has the name.
      stop_listening();
    }
  }

  void stop_listening() {
    std::error_code ignored;
    if (acceptor.is_open() && context.options.socket)
      std::filesystem::remove(*context.options.socket, ignored);
    error_code error;
    std::ignore = acceptor.close(error);
    std::ignore = succession.close(error);
  }

  void accept() {
    if (!acceptor.is_open()) return;
    if (connections.size() + 1 >= kMaxConnections) return accept_later();
    acceptor.async_accept(
        asio::any_io_executor(asio::make_strand(network)), [this](error_code error, Socket socket) {
          if (error || interrupted) return accept_later();  // Most likely it is out of descriptors.
          if (address) std::ignore = socket.set_option(tcp::no_delay(true), error);
          accept();  // First, so that an exception below ends only this connection.
          std::string client = name_of_client(socket);
          const auto connection = std::make_shared<Connection>(
              std::make_unique<SocketTransport>(std::move(socket), tls ? &*tls : nullptr), context,
              std::move(client), draining);
          connections[connection.get()] = connection;
          if (!draining) ++awaited;
          connection->start();
        });
  }

  void accept_later() {
    pause.expires_after(std::chrono::milliseconds(50));
    pause.async_wait([this](error_code /*error*/) { accept(); });
  }

  void forget(Connection* connection) {
    // It is held until then, so that no new one can take its address.
    asio::post(control, [this, closed = connection->shared_from_this()] {
      connections.erase(closed.get());
      if (!closed->is_late()) --awaited;
      if (draining && awaited == 0) network.stop();
    });
  }

  void tick() {
    ticker.expires_after(std::chrono::seconds(10));
    ticker.async_wait([this](error_code error) {
      if (error || draining) return;
      tick();
      context.service->every_ten_seconds();
    });
  }

  // Gives the open connections some time to close.
  void wind_down(void (Connection::*notify)(), std::chrono::seconds time, void (State::*then)()) {
    draining = true;
    for (const auto& [key, connection] : connections) {
      if (const auto open = connection.lock()) ((*open).*notify)();
    }
    if (awaited == 0) stop_network();
    ticker.expires_after(time);
    ticker.async_wait([this, then](error_code error) {
      if (!error) (this->*then)();
    });
  }

  void interrupt() {
    if (std::exchange(interrupted, true)) return;
    stop_listening();
    wind_down(&Connection::interrupt, kLastWords, &State::stop_network);
  }

  void stop_network() { network.stop(); }

  // Their waiting tasks hold replies, which must not outlive the service.
  void stop_formatters() {
    std::unique_lock lock(formatters_mutex);
    const std::unique_ptr<asio::thread_pool> pool = std::move(formatters);
    lock.unlock();
  }

  void await_signal() {
    signals.async_wait([this](error_code /*error*/, int signal) {
      if (signal == SIGINT || draining || connections.empty()) return interrupt();
      await_successor();
      log::info("finishing the requests in flight, for up to {} s", context.options.drain.count());
      wind_down(&Connection::drain, context.options.drain, &State::interrupt);
      await_signal();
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

HttpServer::HttpServer(config::HttpOptions options) : state_(std::make_unique<State>()) {
  const config::HttpOptions& given = state_->context.options = std::move(options);
  if (!given.tls.certificate_file.empty()) state_->tls = tls_context(given.tls);
  const std::string host = given.host.value_or("127.0.0.1");
  try {
    state_->dismiss_predecessor();
    given.socket ? state_->bind_socket(*given.socket) : state_->bind_port(host, given.port);
  } catch (const boost::system::system_error& error) {
    fail("cannot listen on {}: {}",
         given.socket.value_or(fmt::format("{} port {}", host, given.port)),
         error.code().message());
  }
}

HttpServer::~HttpServer() { state_->stop_listening(); }

std::string HttpServer::url() const {
  if (!state_->address) return "unix:" + *state_->context.options.socket;
  const asio::ip::address host = state_->address->address();
  return fmt::format("{}://{}:{}", state_->tls ? "https" : "http",
                     host.is_v6() ? "[" + host.to_string() + "]" : host.to_string(),
                     state_->address->port());
}

bool HttpServer::is_loopback() const {
  return !state_->address || state_->address->address().is_loopback();
}

void HttpServer::stop() {
  asio::post(state_->control, [this] { state_->interrupt(); });
}

void HttpServer::run(const HttpService& service, const std::function<void()>& on_ready) {
  State& state = *state_;
  error_code error;
  if (state.acceptor.listen(asio::socket_base::max_listen_connections, error)) {
    fail("cannot listen on {}: {}", url(), error.message());
  }
  state.context.service = &service;
  state.context.run_on_worker = [&](std::function<void()> task) {
    asio::post(state.workers, std::move(task));
  };
  state.context.run_on_formatter = [&](std::function<void()> task) {
    const std::shared_lock lock(state.formatters_mutex);
    if (state.formatters) asio::post(*state.formatters, std::move(task));
  };
  state.context.on_closed = [&](Connection* connection) { state.forget(connection); };
  state.signals.add(SIGINT);
  state.signals.add(SIGTERM);
  state.await_signal();
  state.tick();
  state.accept();
  on_ready();

  // A second thread keeps streams flowing while the first reads or encrypts a large body.
  std::thread second([&] { state.run_network(); });
  state.run_network();
  second.join();
  state.stop_listening();
  state.workers.stop();
  state.workers.join();
  state.stop_formatters();
  service.on_stop();
}

}  // namespace isoline::server
