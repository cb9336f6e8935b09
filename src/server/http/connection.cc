#include "server/http/connection.h"

#include <utility>

#include "api/errors.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "base/strings.h"

namespace isoline::server {
namespace {

using Timer = Transport::Timer;

constexpr std::chrono::seconds kLinger{5};
constexpr size_t kMaxUnreadBytes = size_t{64} << 20U;
// A body up to this size is read even if the request will be refused, to keep the connection.
constexpr size_t kSmallBodyBytes = size_t{64} << 10U;

}  // namespace

// A callback that keeps the connection alive, and whose failure ends no more than the connection.
template <typename... Args>
auto Connection::guarded(void (Connection::*step)(Args...)) {
  return [self = shared_from_this(), step](Args... arguments) {
    self->dispatch([&connection = *self, step, arguments...] {
      if (connection.phase_ != Phase::kClosed) (connection.*step)(arguments...);
    });
  };
}

void Connection::dispatch(std::function<void()> step) {
  transport_->dispatch([self = shared_from_this(), step = std::move(step)] {
    try {
      step();
    } catch (const std::exception& error) {
      log::error("dropping a connection: {}", error.what());
      self->close();
    }
  });
}

void Connection::post(std::function<void()> task) {
  std::unique_lock lock(tasks_mutex_);
  const std::shared_ptr<Tasks> pending = tasks_.lock();
  const std::shared_ptr<Tasks> tasks = pending ? pending : std::make_shared<Tasks>();
  tasks->push_back(std::move(task));
  tasks_ = tasks;
  lock.unlock();
  if (!pending) schedule(tasks);
}

void Connection::schedule(const std::shared_ptr<Tasks>& tasks) {
  context_.run_on_formatter([self = shared_from_this(), tasks] { self->run_tasks(tasks); });
}

// A long backlog goes to the back of the line now and then, so that it holds up no other client.
void Connection::run_tasks(const std::shared_ptr<Tasks>& tasks) {
  constexpr double kTurnSeconds = 0.002;
  const CancellationScope scope(cancellation_);
  std::unique_lock lock(tasks_mutex_);
  for (const Stopwatch turn; !tasks->empty() && turn.seconds() < kTurnSeconds; tasks->pop_front()) {
    std::function<void()> task = std::move(tasks->front());
    lock.unlock();
    try {
      std::exchange(task, nullptr)();
    } catch (const std::exception& error) {
      log::error("dropping a connection: {}", error.what());
      dispatch([this] { close(); });
    }
    lock.lock();
  }
  tasks->empty() ? tasks_.reset() : schedule(tasks);
}

void Connection::start() {
  dispatch([this] {
    transport_->set(Timer::kRead, context_.options.patience, guarded(&Connection::close));
    transport_->handshake(guarded(&Connection::on_handshake));
  });
}

void Connection::on_handshake(bool succeeded) {
  succeeded ? await_request(context_.options.patience) : close();
}

void Connection::drain() {
  dispatch([this] {
    draining_ = true;
    keep_alive_ = false;
    if (phase_ == Phase::kIdle || phase_ == Phase::kLingering) close();
  });
}

void Connection::interrupt() {
  drain();
  cancellation_.cancel();
  dispatch([this] {
    if (phase_ == Phase::kHeader || phase_ == Phase::kBody)
      refuse(503, std::string(api::kShuttingDown));
    if (phase_ == Phase::kAnswering && !finished_) report_interruption();
  });
}

void Connection::await_request(std::chrono::seconds patience) {
  phase_ = Phase::kIdle;
  finished_ = head_only_ = intercepted_ = false;
  headers_.clear();
  reader_.emplace();
  transport_->set(Timer::kRead, patience, guarded(&Connection::time_out));
  parse();
  read();
}

// Reading goes on while a request is answered: that is how a disconnect shows.
void Connection::read() {
  const size_t room = std::min(received_.size(), kMaxHeaderBytes - input_.size());
  if (phase_ == Phase::kClosed || room == 0 || std::exchange(reading_, true)) return;
  transport_->read_some(std::span(received_).first(room), guarded(&Connection::on_read));
}

void Connection::on_read(size_t bytes) {
  reading_ = false;
  if (bytes == 0) return close();
  if (phase_ != Phase::kLingering) input_.append(received_.data(), bytes);
  parse();
  read();
}

void Connection::parse() {
  if (phase_ == Phase::kIdle && input_.find_first_not_of("\r\n") != std::string::npos) {
    phase_ = Phase::kHeader;
    transport_->set(Timer::kRead, context_.options.patience, guarded(&Connection::time_out));
  }
  if (phase_ == Phase::kIdle) input_.clear();
  try {
    while (phase_ == Phase::kHeader || phase_ == Phase::kBody) {
      if (reader_->is_done()) return hand_over();
      const size_t taken = reader_->read(input_);
      if (phase_ == Phase::kHeader) {
        if (!reader_->has_header()) return;
        on_header();
        continue;
      }
      body_bytes_ += taken;
      context_.buffered_body_bytes += taken;
      if (context_.buffered_body_bytes > kMaxBufferedBodyBytes && body_bytes_ > kSmallBodyBytes) {
        add_header("Retry-After", "1");
        return refuse(503, "too many large requests are being read at once");
      }
      if (taken == 0 && !reader_->is_done()) return;
    }
  } catch (const api::StatusError& error) {
    refuse(error.status(), error.what());
  }
}

void Connection::take_head() {
  request_ = reader_->head();
  request_.cancellation = cancellation_;
  request_.is_late = is_late_;
  exchange_ = {client_, request_.method, request_.path, request_.id};
  add_header("X-Request-Id", request_.id);
}

void Connection::on_header() {
  take_head();
  chunked_ = reader_->is_http_11();
  head_only_ = request_.method == "HEAD";
  keep_alive_ = false;  // Until the body has been read.
  if (reader_->announced_length().value_or(SIZE_MAX) > kSmallBodyBytes && intercept()) return;

  phase_ = Phase::kBody;
  transport_->set(Timer::kRead, context_.options.patience, guarded(&Connection::time_out));
  if (chunked_ && ascii_lower(request_.header("expect")) == "100-continue") {
    write("HTTP/1.1 100 Continue\r\n\r\n", false);
  }
}

bool Connection::intercept() {
  phase_ = Phase::kAnswering;
  transport_->set(Timer::kRead, {}, nullptr);
  const auto& intercept = context_.service->intercept;
  return !std::exchange(intercepted_, true) && intercept(request_, shared_from_this());
}

void Connection::hand_over() {
  keep_alive_ = reader_->keeps_alive() && !draining_;
  request_.body = reader_->take_body();
  exchange_->request_bytes = request_.body.size();
  if (intercept()) return;
  context_.run_on_worker([self = shared_from_this(), request = std::move(request_),
                          bytes = std::exchange(body_bytes_, 0)] {
    self->context_.service->handle(request, self);
    self->context_.buffered_body_bytes -= bytes;
  });
}

void Connection::refuse(int status, const std::string& message) {
  if (phase_ == Phase::kHeader) take_head();
  phase_ = Phase::kAnswering;
  keep_alive_ = false;
  transport_->set(Timer::kRead, {}, nullptr);
  context_.service->refuse(request_, *this, status, message);
}

void Connection::time_out() {
  if (phase_ == Phase::kIdle) return close();
  refuse(408,
         fmt::format("the request took over {} s to arrive", context_.options.patience.count()));
}

void Connection::add_header(std::string name, std::string value) {
  std::erase_if(value, [](char c) { return c == '\r' || c == '\n'; });
  dispatch([this, line = name + ": " + value + "\r\n"] { headers_ += line; });
}

void Connection::send_as(std::string content_type, int status, std::string body) {
  const std::string fields =
      fmt::format("Content-Type: {}\r\nContent-Length: {}", content_type, body.size());
  dispatch([this, status, fields, body = std::move(body)]() mutable {
    if (head_only_) body.clear();
    if (body.size() <= kSmallBodyBytes) return write(response_head(status, fields) + body, true);
    write(response_head(status, fields), false);  // Joining them would copy a large body.
    write(std::move(body), true);
  });
}

void Connection::open_events(std::function<void()> on_silence) {
  dispatch([this, on_silence = std::move(on_silence)] {
    on_silence_ = on_silence;
    keep_alive_ = keep_alive_ && chunked_;  // Else only closing can end the stream.
    write(response_head(200, fmt::format("Content-Type: text/event-stream; charset=utf-8\r\n"
                                         "Cache-Control: no-cache{}",
                                         chunked_ ? "\r\nTransfer-Encoding: chunked" : "")),
          false);
    await_silence();
  });
}

void Connection::await_silence() {
  if (context_.options.heartbeat.count() == 0 || phase_ != Phase::kAnswering || finished_) return;
  transport_->set(Timer::kRead, context_.options.heartbeat, guarded(&Connection::send_heartbeat));
}

void Connection::send_heartbeat() {
  if (finished_) return;
  write_event(": keep-alive\n\n");
  post(on_silence_);
}

void Connection::send_named_event(std::string name, std::string data) {
  // Clients such as httpx end a line at these too. The data is JSON, which can escape them.
  for (const auto& [raw, escaped] :
       {std::pair("\u0085", "\\u0085"), {"\u2028", "\\u2028"}, {"\u2029", "\\u2029"}}) {
    if (data.find(raw) != std::string::npos) data = replace_all(data, raw, escaped);
  }
  const std::string heading = name.empty() ? "" : "event: " + std::move(name) + "\n";
  dispatch([this, event = heading + "data: " + std::move(data) + "\n\n"] { write_event(event); });
}

void Connection::write_event(const std::string& event) {
  if (queued_.size() > kMaxUnreadBytes) return close();
  write(chunked_ ? fmt::format("{:x}\r\n{}\r\n", event.size(), event) : event, false);
  await_silence();
}

void Connection::end_events() {
  dispatch([this] { write(chunked_ ? "0\r\n\r\n" : "", true); });
}

void Connection::on_interruption(std::function<void(bool)> callback) {
  dispatch([this, callback = std::move(callback)] {
    on_interruption_ = callback;
    if (cancellation_.cancelled()) report_interruption();
  });
}

void Connection::report_interruption() {
  if (!on_interruption_) return;
  post(std::bind_front(std::exchange(on_interruption_, nullptr), phase_ != Phase::kClosed));
}

std::string Connection::response_head(int status, const std::string& fields) {
  if (exchange_) exchange_->status = status;
  return fmt::format("HTTP/1.1 {} {}\r\n{}\r\n{}Connection: {}\r\n\r\n", status,
                     reason_phrase(status), fields, headers_, keep_alive_ ? "keep-alive" : "close");
}

void Connection::write(std::string bytes, bool is_last) {
  if (phase_ != Phase::kAnswering && phase_ != Phase::kBody) return;
  if (finished_) return;  // An interrupted request can be answered twice.
  exchange_->response_bytes += bytes.size();
  exchange_->is_complete = is_last;
  if (is_last) end_exchange();
  queued_ = queued_.empty() ? std::move(bytes) : std::move(queued_) + bytes;
  finished_ = is_last;
  if (writing_.empty()) flush(true);
}

void Connection::end_exchange() {
  const std::optional<HttpExchange> over = std::exchange(exchange_, std::nullopt);
  if (over) context_.service->on_exchange(*over);
}

void Connection::flush(bool succeeded) {
  if (!succeeded) return close();
  writing_ = std::exchange(queued_, {});
  if (writing_.empty()) {
    transport_->set(Timer::kWrite, {}, nullptr);
    if (finished_) finish_response();
    return;
  }
  transport_->set(Timer::kWrite, context_.options.patience, guarded(&Connection::close));
  transport_->write(writing_, guarded(&Connection::flush));
}

void Connection::finish_response() {
  on_interruption_ = nullptr;
  request_ = {};
  reader_.reset();
  context_.buffered_body_bytes -= std::exchange(body_bytes_, 0);
  if (keep_alive_) return await_request(context_.options.keep_alive);
  // Closing with input unread would reset the connection, and the client would lose the response.
  phase_ = Phase::kLingering;
  transport_->set(Timer::kRead, kLinger, guarded(&Connection::close));
  input_.clear();
  transport_->end_output(guarded(draining_ ? &Connection::close : &Connection::read));
}

void Connection::close() {
  if (std::exchange(phase_, Phase::kClosed) == Phase::kClosed) return;
  transport_->close();
  end_exchange();
  context_.buffered_body_bytes -= std::exchange(body_bytes_, 0);
  cancellation_.cancel();
  report_interruption();
  context_.on_closed(this);
}

}  // namespace isoline::server
