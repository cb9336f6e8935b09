#include <spng.h>

#include <charconv>
#include <memory>

#include "base/error.h"
#include "media/formats/formats.h"

namespace isoline::media {
namespace {

constexpr size_t kMaxMetadataBytes = size_t{32} << 20U;  // It may be compressed too.

void check(int status) {
  if (status != 0) reject("it is a damaged or unsupported PNG: {}", spng_strerror(status));
}

// ImageMagick's form: three lines of heading, and then lines of hexadecimal.
std::string profile_in(std::string_view text) {
  std::string bytes;
  for (size_t at = 0, lines = 0; at + 1 < text.size(); ++at) {
    if (text[at] == '\n') {
      ++lines;
    } else if (lines >= 3) {
      uint8_t byte = 0;
      std::from_chars(text.data() + at, text.data() + at + 2, byte, 16);
      bytes += static_cast<char>(byte);
      ++at;
    }
  }
  return bytes;
}

std::string_view text_of(spng_ctx* png, std::string_view keyword) {
  uint32_t count = 0;
  if (spng_get_text(png, nullptr, &count) != 0) return {};
  std::vector<spng_text> texts(count);
  if (spng_get_text(png, texts.data(), &count) != 0) return {};
  for (const spng_text& each : texts) {
    if (each.text != nullptr && each.keyword == keyword) return each.text;
  }
  return {};
}

unsigned png_orientation(spng_ctx* png) {
  const std::string_view xmp = text_of(png, "XML:com.adobe.xmp");
  spng_exif exif{};
  if (spng_get_exif(png, &exif) == 0) return orientation_in({exif.data, exif.length}, xmp);
  return orientation_in(profile_in(text_of(png, "Raw profile type exif")), xmp);
}

}  // namespace

Image decode_png(std::string_view bytes, Colour background) {
  const std::unique_ptr<spng_ctx, decltype(&spng_ctx_free)> png(spng_ctx_new(0), spng_ctx_free);
  check(spng_set_chunk_limits(png.get(), kMaxMetadataBytes, kMaxMetadataBytes));
  check(spng_set_png_buffer(png.get(), bytes.data(), bytes.size()));
  spng_ihdr header{};
  check(spng_get_ihdr(png.get(), &header));
  Image image({header.width, header.height});

  std::vector<uint8_t> rgba(4 * image.size.area());
  check(spng_decode_image(png.get(), rgba.data(), rgba.size(), SPNG_FMT_RGBA8, SPNG_DECODE_TRNS));
  composite(rgba.data(), background, image);
  return upright(std::move(image), png_orientation(png.get()));
}

}  // namespace isoline::media
