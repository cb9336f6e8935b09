#pragma once

#include <cstddef>

namespace isoline::text {

// Finds where a JSON value ends, without judging it.
class ValueScanner {
 public:
  bool in_string() const { return in_string_; }
  size_t depth() const { return depth_; }
  bool is_closed() const { return !in_string_ && depth_ == 0; }

  void read(char byte) {
    if (in_string_) {
      in_string_ = escaped_ || byte != '"';
      escaped_ = !escaped_ && byte == '\\';
    } else if (byte == '"') {
      in_string_ = true;
    } else if (byte == '{' || byte == '[') {
      ++depth_;
    } else if ((byte == '}' || byte == ']') && depth_ > 0) {
      --depth_;
    }
  }

 private:
  size_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

}  // namespace isoline::text
