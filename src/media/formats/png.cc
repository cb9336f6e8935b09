#include <spng.h>

#include <memory>

#include "base/error.h"
#include "media/formats/formats.h"

namespace isoline::media {
namespace {

constexpr size_t kMaxMetadataBytes = size_t{32} << 20U;  // It may be compressed too.

void check(int status) {
  if (status != 0) reject("it is a damaged or unsupported PNG: {}", spng_strerror(status));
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
  spng_exif exif{};
  if (spng_get_exif(png.get(), &exif) != 0) return image;
  return upright(std::move(image), exif_orientation({exif.data, exif.length}));
}

}  // namespace isoline::media
