#include <algorithm>
#include <cstdlib>

#include "base/arithmetic.h"
#include "base/error.h"
#include "media/formats/formats.h"

namespace isoline::media {
namespace {

constexpr size_t kFileHeaderBytes = 14;
constexpr size_t kOldHeaderBytes = 12;
constexpr size_t kMasksAt = 54;

enum Compression : uint8_t { kNone, kRuns8, kRuns4, kMasks };

uint32_t little_endian(std::string_view bytes, size_t offset, size_t count, const char* format) {
  if (offset + count > bytes.size()) reject("it is a damaged {}: it ends too soon", format);
  uint32_t value = 0;
  while (count-- > 0) value = value << 8U | static_cast<uint8_t>(bytes[offset + count]);
  return value;
}

class Bitmap {
 public:
  explicit Bitmap(std::string_view bytes)
      : bytes_(bytes),
        header_(number(kFileHeaderBytes, 4)),
        is_old_(header_ == kOldHeaderBytes),
        width_(number(18, is_old_ ? 2 : 4)),
        height_(is_old_ ? static_cast<int32_t>(number(20, 2))
                        : static_cast<int32_t>(number(22, 4))),
        bits_(number(is_old_ ? 24 : 28, 2)),
        compression_(is_old_ ? 0 : number(30, 4)),
        start_(number(10, 4)) {
    const bool has_palette = bits_ == 1 || bits_ == 4 || bits_ == 8;
    const bool has_masks = bits_ == 16 || bits_ == 32;
    const std::array fits{has_palette || has_masks || bits_ == 24, bits_ == 8, bits_ == 4,
                          has_masks};
    if (compression_ >= fits.size() || !fits[compression_]) {
      reject("it is a BMP of {} bits with compression {}, which is not supported", bits_,
             compression_);
    }
    if (bits_ == 16) masks_ = {0x7C00, 0x03E0, 0x001F, 0};
    if (compression_ != kMasks) return;
    for (size_t c = 0; c < (header_ >= 56 ? 4 : 3); ++c) masks_[c] = number(kMasksAt + 4 * c, 4);
  }

  // An icon's bitmap follows its palette, and its height counts a mask that ends the bytes.
  Image decode_icon(bool has_alpha, Colour background) {
    const size_t colours = bits_ > 8 ? 0 : (number(46, 4) > 0 ? number(46, 4) : 1U << bits_);
    const bool has_own_masks = compression_ == kMasks && header_ < 52;
    start_ = kFileHeaderBytes + header_ + 4 * (has_own_masks ? 3 : colours);
    height_ /= 2;
    if (has_alpha && bits_ == 32) masks_[3] = 0xFF00'0000;
    Image image = decode(background);
    if (has_alpha) return image;

    const auto [width, height] = image.size;
    const size_t stride = round_up(width, 32) / 8;
    const size_t mask = std::max(bytes_.size(), start_ + stride * height) - stride * height;
    for (size_t y = 0; y < height; ++y) {
      for (size_t x = 0; x < width; ++x) {
        if ((number(mask + (height - 1 - y) * stride + x / 8, 1) << x % 8 & 0x80U) != 0)
          std::ranges::copy(background, image.at(x, y));
      }
    }
    return image;
  }

  Image decode(Colour background) {
    Image image({width_, static_cast<size_t>(std::abs(height_))});
    rgba_.assign(4 * image.size.area(), 0);
    compression_ == kRuns8 || compression_ == kRuns4 ? read_runs() : read_rows();
    composite(rgba_.data(), background, image);
    return image;
  }

 private:
  uint32_t number(size_t offset, size_t count) const {
    return little_endian(bytes_, offset, count, "BMP");
  }

  // The `index`th pixel from `offset` on.
  uint32_t pixel_at(size_t offset, size_t index) const {
    if (bits_ >= 8) return number(offset + index * bits_ / 8, bits_ / 8);
    const size_t shift = 8 - bits_ - index * bits_ % 8;
    return number(offset + index * bits_ / 8, 1) >> shift & ((1U << bits_) - 1);
  }

  // Rows are stored from the bottom up, unless the height is negative.
  void put(size_t x, size_t row, uint32_t pixel) {
    const auto rows = static_cast<size_t>(std::abs(height_));
    if (x >= width_ || row >= rows) return;
    if (bits_ <= 8)
      pixel = number(kFileHeaderBytes + header_ + size_t{pixel} * (is_old_ ? 3 : 4), 3);
    uint8_t* out = &rgba_[4 * ((height_ < 0 ? row : rows - 1 - row) * width_ + x)];
    for (const uint32_t mask : masks_) {
      *out++ = static_cast<uint8_t>(mask == 0 ? 255 : uint64_t{pixel & mask} * 255 / mask);
    }
  }

  void read_rows() {
    const size_t stride = round_up(width_ * bits_, 32) / 8;
    for (size_t row = 0; row < rgba_.size() / 4 / width_; ++row) {
      for (size_t x = 0; x < width_; ++x) put(x, row, pixel_at(start_ + row * stride, x));
    }
  }

  // Pairs of a count and a byte to repeat. A count of zero makes the byte a command.
  void read_runs() {
    enum Command : uint8_t { kEndOfRow, kEnd, kSkip };
    for (size_t at = start_, x = 0, row = 0; row < rgba_.size() / 4 / width_;) {
      const size_t count = number(at, 1);
      const size_t command = number(at + 1, 1);
      at += 2;
      if (count > 0) {
        for (size_t i = 0; i < count && x < width_; ++i)
          put(x++, row, pixel_at(at - 1, i % (8 / bits_)));
      } else if (command == kEndOfRow) {
        x = 0;
        ++row;
      } else if (command == kEnd) {
        return;
      } else if (command == kSkip) {
        x += number(at++, 1);
        row += number(at++, 1);
      } else {
        for (size_t i = 0; i < command; ++i) put(x++, row, pixel_at(at, i));
        at += round_up(command * bits_, 16) / 8;
      }
    }
  }

  std::string_view bytes_;
  size_t header_;
  bool is_old_;
  size_t width_;
  int64_t height_;
  size_t bits_;
  size_t compression_;
  size_t start_;
  std::array<uint32_t, 4> masks_{0xFF'0000, 0xFF00, 0xFF, 0};  // Red, green, blue and alpha.
  std::vector<uint8_t> rgba_;
};

}  // namespace

Image decode_bmp(std::string_view bytes, Colour background) {
  return Bitmap(bytes).decode(background);
}

// Pillow's choice among its images: the largest, and of those the one with the fewest colours.
Image decode_ico(std::string_view bytes, Colour background) {
  const auto field = [&](size_t entry, size_t offset, size_t count) {
    return little_endian(bytes, 6 + 16 * entry + offset, count, "ICO");
  };
  const auto merit = [&](size_t entry) {
    const auto side = [&](size_t offset) { return (field(entry, offset, 1) + 255) % 256 + 1; };
    return std::pair(side(0) * side(1), -static_cast<int>(field(entry, 6, 2)));
  };
  size_t best = 0;
  for (size_t entry = 0; entry < little_endian(bytes, 4, 2, "ICO"); ++entry) {
    if (merit(entry) > merit(best)) best = entry;
  }
  const size_t size = field(best, 8, 4);
  const size_t start = field(best, 12, 4);
  if (start + size > bytes.size()) reject("it is a damaged ICO: it ends too soon");
  const std::string_view image = bytes.substr(start, size);
  if (image.starts_with("\x89PNG")) return decode_png(image, background);
  const std::string as_file = std::string(kFileHeaderBytes, '\0').append(image);
  return Bitmap(as_file).decode_icon(field(best, 6, 2) == 32, background);
}

}  // namespace isoline::media
