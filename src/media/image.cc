#include "media/image.h"

#include <algorithm>

#include "base/error.h"
#include "media/formats/formats.h"

namespace isoline::media {

Image::Image(Size wanted) : size(wanted) {
  if (size.width == 0 || size.height == 0) reject("it has no pixels");
  if (size.width > kMaxPixels / size.height) {
    reject("it is {} by {} pixels, and the limit is {} in all", size.width, size.height,
           kMaxPixels);
  }
  pixels.resize(3 * size.area());
}

Image decode_image(std::string_view bytes, Colour background) {
  if (bytes.starts_with("\xFF\xD8\xFF")) return decode_jpeg(bytes);
  if (bytes.starts_with("\x89PNG")) return decode_png(bytes, background);
  if (bytes.starts_with("GIF8")) return decode_gif(bytes, background);
  if (bytes.starts_with("BM")) return decode_bmp(bytes, background);
  if (bytes.starts_with("RIFF") && bytes.find("WEBP") == 8) return decode_webp(bytes, background);
  reject("it is not a JPEG, PNG, WebP, GIF or BMP image");
}

Image upright(Image image, unsigned orientation) {
  if (orientation < 2 || orientation > 8) return image;
  const auto [width, height] = image.size;
  const bool swaps = orientation >= 5;
  const bool mirrors_x = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool mirrors_y =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Image result(swaps ? Size{height, width} : image.size);
  for (size_t y = 0; y < height; ++y) {
    for (size_t x = 0; x < width; ++x) {
      const uint8_t* from = image.at(mirrors_x ? width - 1 - x : x, mirrors_y ? height - 1 - y : y);
      std::copy_n(from, 3, swaps ? result.at(y, x) : result.at(x, y));
    }
  }
  return result;
}

}  // namespace isoline::media
