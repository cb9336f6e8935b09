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

namespace {

// The brands of an ISO media file, four letters each.
std::string_view brands_of(std::string_view bytes) {
  if (bytes.size() < 12 || bytes.substr(4, 4) != "ftyp") return {};
  return bytes.substr(8, std::max<size_t>(static_cast<uint8_t>(bytes[3]), 12) - 8);
}

}  // namespace

Image decode_image(std::string_view bytes, Colour background) {
  if (bytes.starts_with("\xFF\xD8\xFF")) return decode_jpeg(bytes);
  if (bytes.starts_with("\x89PNG")) return decode_png(bytes, background);
  if (bytes.starts_with("GIF8")) return decode_gif(bytes, background);
  if (bytes.starts_with("BM")) return decode_bmp(bytes, background);
  if (bytes.starts_with("RIFF") && bytes.find("WEBP") == 8) return decode_webp(bytes, background);

  using namespace std::string_view_literals;
  const auto starts_with_any = [&](std::initializer_list<std::string_view> starts) {
    return std::ranges::any_of(starts, [&](auto start) { return bytes.starts_with(start); });
  };
  if (starts_with_any({"II*\0"sv, "MM\0*"sv, "II+\0"sv, "MM\0+"sv}))
    return decode_tiff(bytes, background);
  if (starts_with_any({"\0\0\0\x0CjP  "sv, "\xFF\x4F\xFF\x51"}))
    return decode_jpeg2000(bytes, background);
  if (starts_with_any({"P1", "P2", "P3", "P4", "P5", "P6"})) return decode_pnm(bytes);
  const auto is_branded = [brands = brands_of(bytes)](const char* brand) {
    return brands.find(brand) != brands.npos;
  };
  if (is_branded("avif") || is_branded("avis")) return decode_avif(bytes, background);
  if (is_branded("heic") || is_branded("heix")) return decode_heic(bytes, background);
  if (bytes.starts_with("\0\0\1\0"sv)) return decode_ico(bytes, background);
  reject("it is not a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, HEIC, JPEG 2000, PNM or ICO image");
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
