#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace isoline::text {

// A list of strings in one buffer. A token has a few bytes, and a std::string takes 32 or more.
class PackedStrings {
 public:
  void push_back(std::string_view text) {
    bytes_ += text;
    starts_.push_back(bytes_.size());
  }

  size_t size() const { return starts_.size() - 1; }
  // Empty past the end.
  std::string_view operator[](size_t index) const {
    if (index >= size()) return "";
    return {bytes_.data() + starts_[index], starts_[index + 1] - starts_[index]};
  }

 private:
  std::string bytes_;
  std::vector<size_t> starts_{0};
};

}  // namespace isoline::text
