#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

namespace isoline::server {

// One client's bytes, over TCP or a Unix socket, with or without TLS. Callbacks run one at a time,
// and all functions but `dispatch` may be called only from them.
class Transport {
 public:
  enum class Timer : uint8_t { kRead, kWrite };

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual void dispatch(std::function<void()> task) = 0;

  virtual void handshake(std::function<void(bool succeeded)> done) = 0;
  // Gives 0 at the end of the input, or on an error.
  virtual void read_some(std::span<char> buffer, std::function<void(size_t bytes)> done) = 0;
  virtual void write(std::string_view bytes, std::function<void(bool succeeded)> done) = 0;
  virtual void end_output(std::function<void()> done) = 0;
  virtual void close() = 0;

  // Replaces what the timer was set to do. An empty `action` stops it.
  virtual void set(Timer timer, std::chrono::seconds delay, std::function<void()> action) = 0;
};

}  // namespace isoline::server
