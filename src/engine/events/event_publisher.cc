#include "engine/events/event_publisher.h"

#include <endian.h>
#include <zmq.h>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"

namespace isoline::engine {
namespace {

std::string offset_endpoint(const std::string& endpoint, size_t replica) {
  if (replica == 0) return endpoint;
  if (!endpoint.starts_with("tcp://")) return fmt::format("{}_dp{}", endpoint, replica);
  const size_t colon = endpoint.rfind(':') + 1;
  const size_t port = parse_number<size_t>(endpoint.substr(colon)).value_or(0);
  return port == 0 ? endpoint : endpoint.substr(0, colon) + std::to_string(port + replica);
}

// Returns the endpoint, with the port that the system chose if it was 0.
std::string attach(void* socket, const std::string& endpoint, bool binds) {
  if ((binds ? zmq_bind : zmq_connect)(socket, endpoint.c_str()) != 0)
    fail("cannot publish KV events at {}: {}", endpoint, zmq_strerror(zmq_errno()));
  std::array<char, 512> name{};
  size_t size = name.size();
  zmq_getsockopt(socket, ZMQ_LAST_ENDPOINT, name.data(), &size);
  return binds ? replace_all(name.data(), "//0.0.0.0:", "//*:") : endpoint;
}

std::string counter_frame(uint64_t number) {
  const uint64_t big_endian = htobe64(number);
  return {reinterpret_cast<const char*>(&big_endian), sizeof big_endian};
}

void send_frames(void* socket, std::initializer_list<std::string_view> frames) {
  for (const std::string_view& frame : frames) {
    zmq_send(socket, frame.data(), frame.size(),
             ZMQ_DONTWAIT | (&frame + 1 != frames.end() ? ZMQ_SNDMORE : 0));
  }
}

// The first frames of the next message. None once the context has been shut down.
std::optional<std::vector<std::string>> receive_frames(void* socket) {
  constexpr size_t kMostFrames = 4;
  std::vector<std::string> frames;
  for (int has_more = 1; has_more != 0;) {
    std::array<char, 256> frame{};
    const int size = zmq_recv(socket, frame.data(), frame.size(), 0);
    if (size < 0 && zmq_errno() == EINTR) continue;
    if (size < 0) return std::nullopt;
    if (frames.size() < kMostFrames)
      frames.emplace_back(frame.data(), std::min<size_t>(size, frame.size()));
    size_t option_size = sizeof has_more;
    zmq_getsockopt(socket, ZMQ_RCVMORE, &has_more, &option_size);
  }
  return frames;
}

}  // namespace

EventPublisher::EventPublisher(loading::KvEventsOptions options, size_t replica)
    : options_(std::move(options)),
      replica_(replica),
      context_(zmq_ctx_new(), zmq_ctx_term),
      publisher_(make_socket(ZMQ_PUB, options_.hwm)),
      replayer_(make_socket(ZMQ_ROUTER, static_cast<int>(2 * (options_.buffer_steps + 1)))) {
  const std::string endpoint =
      offset_endpoint(options_.endpoint.value_or("tcp://127.0.0.1:5557"), replica);
  // As in vLLM, an endpoint that names a host is a subscriber's.
  const bool binds = !options_.endpoint || endpoint.find('*') != endpoint.npos ||
                     endpoint.find("::") != endpoint.npos || endpoint.starts_with("ipc://");
  options_.endpoint = attach(publisher_.get(), endpoint, binds);
  log::info("KV events, which hold prompts' tokens, go to whoever {} {}",
            binds ? "connects to" : "listens at", *options_.endpoint);
  if (!options_.replay_endpoint) return;
  options_.replay_endpoint =
      attach(replayer_.get(), offset_endpoint(*options_.replay_endpoint, replica), true);
  replays_ = std::jthread([this] { serve_replays(); });
}

EventPublisher::~EventPublisher() { zmq_ctx_shutdown(context_.get()); }

EventPublisher::Handle EventPublisher::make_socket(int type, int most_queued) {
  Handle socket(zmq_socket(context_.get(), type), zmq_close);
  const int linger = 0;
  const int64_t most_received = 4096;
  zmq_setsockopt(socket.get(), ZMQ_SNDHWM, &most_queued, sizeof most_queued);
  zmq_setsockopt(socket.get(), ZMQ_LINGER, &linger, sizeof linger);
  zmq_setsockopt(socket.get(), ZMQ_MAXMSGSIZE, &most_received, sizeof most_received);
  return socket;
}

void EventPublisher::publish(Json events) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const auto payload = std::make_shared<std::string>();
  Json::to_msgpack(Json::array({now.count(), std::move(events), replica_}), *payload);
  const std::lock_guard lock(mutex_);
  send_frames(publisher_.get(), {options_.topic, counter_frame(batches_++), *payload});
  if (options_.replay_endpoint) latest_.push_back(payload);
  if (latest_.size() > options_.buffer_steps) latest_.pop_front();
}

// A subscriber that has missed some batches names the first that it wants.
void EventPublisher::serve_replays() {
  while (const auto frames = receive_frames(replayer_.get())) {
    uint64_t wanted = 0;
    if (frames->size() != 3 || frames->back().size() != sizeof wanted) continue;
    std::memcpy(&wanted, frames->back().data(), sizeof wanted);
    std::unique_lock lock(mutex_);
    const auto payloads = latest_;
    uint64_t number = batches_ - payloads.size();
    lock.unlock();
    for (const auto& payload : payloads) {
      if (number >= be64toh(wanted))
        send_frames(replayer_.get(),
                    {frames->front(), "", options_.topic, counter_frame(number), *payload});
      ++number;
    }
    send_frames(replayer_.get(), {frames->front(), "", "", counter_frame(UINT64_MAX), ""});
  }
}

}  // namespace isoline::engine
