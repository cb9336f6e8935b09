#include <algorithm>
#include <cmath>

#include "base/cancellation.h"
#include "base/error.h"
#include "base/strings.h"
#include "media/formats/formats.h"

namespace isoline::media {
namespace {

// Netpbm's formats, which scanners write: P1 to P3 as text, and P4 to P6 as bytes.
class PnmReader {
 public:
  explicit PnmReader(std::string_view bytes) : kind_(bytes[1] - '1'), rest_(bytes.substr(2)) {}

  Image read() {
    const size_t width = number();
    Image image({width, number()});
    if (!is_bilevel()) largest_ = number();
    if (largest_ == 0 || largest_ > UINT16_MAX) refuse("its largest level is out of range");
    if (!is_text()) next_byte();
    for (size_t y = 0; y < image.size.height; ++y) {
      throw_if_cancelled();
      for (size_t x = 0; x < width; ++x) {
        uint8_t* pixel = image.at(x, y);
        for (size_t c = 0; c < 3; ++c) pixel[c] = c == 0 || has_colour() ? level(x) : pixel[0];
      }
    }
    return image;
  }

 private:
  bool is_text() const { return kind_ < 3; }
  bool is_bilevel() const { return kind_ % 3 == 0; }
  bool has_colour() const { return kind_ % 3 == 2; }

  [[noreturn]] static void refuse(const char* cause) { reject("it is a damaged PNM: {}", cause); }

  unsigned next_byte() {
    if (rest_.empty()) refuse("it ends too soon");
    const auto byte = static_cast<uint8_t>(rest_.front());
    rest_.remove_prefix(1);
    return byte;
  }

  size_t number(size_t most_terms = SIZE_MAX) {
    const auto skip_to = [&](size_t at) { rest_.remove_prefix(std::min(at, rest_.size())); };
    for (skip_to(rest_.find_first_not_of(kAsciiSpace)); rest_.starts_with('#');
         skip_to(rest_.find_first_not_of(kAsciiSpace))) {
      skip_to(rest_.find_first_of("\r\n"));
    }
    const std::string_view field = rest_.substr(0, most_terms);
    const std::string_view digits = field.substr(0, field.find_first_not_of("0123456789"));
    const std::optional<size_t> value = parse_number<size_t>(digits);
    if (!value) refuse("a number is missing");
    skip_to(digits.size());
    return *value;
  }

  uint8_t level(size_t x) {
    if (is_bilevel()) {
      if (!is_text() && x % 8 == 0) bits_ = next_byte();
      return (is_text() ? number(1) : bits_ << x % 8 & 0x80U) != 0 ? 0 : 255;
    }
    size_t value = is_text() ? number() : next_byte();
    if (!is_text() && largest_ > UINT8_MAX) value = value << 8U | next_byte();
    // Pillow clips grey of 16 bits. Its upper byte is taken, as in the other formats.
    if (largest_ == UINT16_MAX && !has_colour())
      return static_cast<uint8_t>(std::min(value, largest_) >> 8U);
    const double share =
        static_cast<double>(std::min(value, largest_)) / static_cast<double>(largest_);
    return static_cast<uint8_t>(std::nearbyint(share * 255));
  }

  int kind_;
  std::string_view rest_;
  size_t largest_ = 1;
  unsigned bits_ = 0;
};

}  // namespace

Image decode_pnm(std::string_view bytes) { return PnmReader(bytes).read(); }

}  // namespace isoline::media
