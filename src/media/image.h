#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

// Images and video, from the bytes that a user sends to the pixels that a model sees. Whatever is
// wrong with those bytes is an InputError.
namespace isoline::media {

inline constexpr size_t kMaxPixels = size_t{1} << 26U;  // Of an image or a frame, as it is stored.

using Colour = std::array<uint8_t, 3>;
inline constexpr Colour kWhite{255, 255, 255};

struct Size {
  size_t width = 0;
  size_t height = 0;

  size_t area() const { return width * height; }
  bool operator==(const Size&) const = default;
};

// Rows of 8-bit red, green and blue.
struct Image {
  Image() = default;
  // Black. Refuses an empty size, or one beyond kMaxPixels.
  explicit Image(Size wanted);

  uint8_t* at(size_t x, size_t y) { return &pixels[(y * size.width + x) * 3]; }
  const uint8_t* at(size_t x, size_t y) const { return &pixels[(y * size.width + x) * 3]; }

  Size size;
  std::vector<uint8_t> pixels;
};

// Recognises the format by content. Gives what a viewer shows: upright, and over the background.
// Of an animation, the first frame.
Image decode_image(std::string_view bytes, Colour background = kWhite);

// `orientation` is EXIF's, from 1 to 8.
Image upright(Image image, unsigned orientation);

enum class Filter : uint8_t { kLanczos = 1, kBilinear = 2, kBicubic = 3 };  // Pillow's numbers.

// Antialiased: the width and then the height, each exactly as Pillow does it. That is
// within a level of torchvision, which transformers uses.
Image resize(Image image, Size size, Filter filter = Filter::kBicubic);

Image crop(const Image& image, size_t left, size_t top, Size size);

}  // namespace isoline::media
