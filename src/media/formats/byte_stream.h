#pragma once

#include <algorithm>
#include <string_view>

namespace isoline::media {

// A file in memory, for the callbacks of a C library.
struct ByteStream {
  std::string_view bytes;
  size_t position = 0;

  static ByteStream& of(void* opaque) { return *static_cast<ByteStream*>(opaque); }

  // Returns how many there were.
  size_t read(void* out, size_t count) {
    count = bytes.copy(static_cast<char*>(out), count, std::min(position, bytes.size()));
    position += count;
    return count;
  }
};

}  // namespace isoline::media
