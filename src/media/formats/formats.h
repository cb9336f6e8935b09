#pragma once

#include "media/image.h"

// One decoder for each format. Each makes its Image from the header, which refuses too many pixels
// before any is decoded.
namespace isoline::media {

Image decode_jpeg(std::string_view bytes);
Image decode_png(std::string_view bytes, Colour background);
Image decode_webp(std::string_view bytes, Colour background);
Image decode_gif(std::string_view bytes, Colour background);
Image decode_bmp(std::string_view bytes, Colour background);
Image decode_ico(std::string_view bytes, Colour background);
Image decode_tiff(std::string_view bytes, Colour background);
Image decode_avif(std::string_view bytes, Colour background);
Image decode_heic(std::string_view bytes, Colour background);
Image decode_jpeg2000(std::string_view bytes, Colour background);
Image decode_pnm(std::string_view bytes);

// From EXIF data, with or without its "Exif" prefix; or else from XMP. Upright, if neither says.
unsigned orientation_in(std::string_view exif, std::string_view xmp);

// a * b / 255, to the nearest level.
constexpr uint8_t scale_level(unsigned a, unsigned b) {
  return static_cast<uint8_t>((a * b + 127) / 255);
}

// What is left of white under a coloured ink and the black one.
constexpr uint8_t level_under(unsigned ink, unsigned black) {
  return static_cast<uint8_t>(255 - black - scale_level(ink, 255 - black));
}

inline void composite(const uint8_t* rgba, Colour background, uint8_t* pixel) {
  for (size_t c = 0; c < 3; ++c)
    pixel[c] = scale_level(rgba[c] * rgba[3] + background[c] * (255U - rgba[3]), 1);
}

// Fills the image from as many pixels with alpha.
inline void composite(const uint8_t* rgba, Colour background, Image& image) {
  for (size_t i = 0; i < image.pixels.size(); i += 3, rgba += 4)
    composite(rgba, background, &image.pixels[i]);
}

}  // namespace isoline::media
