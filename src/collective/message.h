#pragma once

#include <algorithm>
#include <cstring>
#include <string_view>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"
#include "collective/link.h"

// Plain values and arrays of them, as they lie in memory. Ranks run one release on little-endian,
// 64-bit machines, so that is the same for all.
namespace isoline::collective {

inline constexpr size_t kItemAlignment = 8;

class Writer {
 public:
  template <typename T>
  Writer& put(const T& value) {
    return append(std::span(&value, 1));
  }

  template <typename Array>
  Writer& put_all(const Array& values) {
    return put(values.size()).append(std::span(values.data(), values.size()));
  }

  Bytes bytes() const { return bytes_; }
  void clear() { bytes_.clear(); }

 private:
  template <typename T>
  Writer& append(std::span<T> values) {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= kItemAlignment);
    const Bytes added = std::as_bytes(values);
    bytes_.insert(bytes_.end(), added.begin(), added.end());
    bytes_.resize(round_up(bytes_.size(), kItemAlignment));
    return *this;
  }

  std::vector<std::byte> bytes_;
};

// The arrays that a reader returns point into the message.
class Reader {
 public:
  explicit Reader(Bytes message) : rest_(message) {}

  bool empty() const { return rest_.empty(); }

  template <typename T>
  T get() {
    return take<T>(1)[0];
  }

  template <typename T>
  std::span<const T> get_all() {
    return take<T>(get<size_t>());
  }

  template <typename T>
  void get_all(std::vector<T>& values) {
    const std::span<const T> found = get_all<T>();
    values.assign(found.begin(), found.end());
  }

  std::string get_text() {
    const std::span<const char> text = get_all<char>();
    return {text.begin(), text.end()};
  }

 private:
  template <typename T>
  std::span<const T> take(size_t count) {
    if (count > rest_.size() / sizeof(T)) fail("a message from another rank is cut short");
    const std::span values(reinterpret_cast<const T*>(rest_.data()), count);
    rest_ = rest_.subspan(std::min(rest_.size(), round_up(values.size_bytes(), kItemAlignment)));
    return values;
  }

  Bytes rest_;
};

// Link::exchange, of a message that is ready. Only a sender's is read.
inline std::span<const Bytes> exchange(Link& link, Bytes message, Range from, Range to,
                                       Wait wait = Wait::kBounded) {
  if (from.contains(link.rank())) std::ranges::copy(message, link.outbox(message.size()).begin());
  return link.exchange(from, to, wait);
}

}  // namespace isoline::collective
