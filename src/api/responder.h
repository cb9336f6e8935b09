#pragma once

#include <functional>
#include <memory>
#include <string>

namespace isoline::api {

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
  // ...or a stream of server-sent events. While it is silent it gets comments, and with each
  // `on_silence` is posted.
  virtual void open_events(std::function<void()> on_silence) = 0;
  virtual void send_named_event(std::string name, std::string data) = 0;
  void send_event(std::string data) { send_named_event("", std::move(data)); }
  virtual void end_events() = 0;

  // Is posted if the client goes, or the server stops while it still waits, before the response is
  // complete. That may have happened already.
  virtual void on_interruption(std::function<void(bool client_waits)> callback) = 0;
  // One responder's tasks run one at a time, in order, on threads that do no I/O.
  virtual void post(std::function<void()> task) = 0;
};
using ResponderPtr = std::shared_ptr<Responder>;

}  // namespace isoline::api
