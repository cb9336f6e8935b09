#pragma once

#include <compare>
#include <initializer_list>
#include <string_view>
#include <vector>

namespace isoline::grammar {

inline constexpr char32_t kLastCharacter = 0x10FFFF;

// A set of code points.
class CharSet {
 public:
  struct Range {
    char32_t first;
    char32_t last;

    auto operator<=>(const Range&) const = default;
  };

  CharSet() = default;
  CharSet(std::initializer_list<Range> ranges) : CharSet(std::vector(ranges)) {}
  explicit CharSet(std::vector<Range> ranges);  // In any order, and they may overlap.
  static CharSet all() { return {{0, kLastCharacter}}; }
  static CharSet of(std::string_view ascii);

  // Sorted, and neither overlapping nor touching.
  const std::vector<Range>& ranges() const { return ranges_; }
  bool empty() const { return ranges_.empty(); }
  bool is_one_character() const {
    return ranges_.size() == 1 && ranges_[0].first == ranges_[0].last;
  }
  bool contains(char32_t code) const;

  CharSet operator~() const;
  CharSet operator|(const CharSet& other) const;
  CharSet operator&(const CharSet& other) const { return ~(~*this | ~other); }
  auto operator<=>(const CharSet&) const = default;

 private:
  std::vector<Range> ranges_;
};

}  // namespace isoline::grammar
