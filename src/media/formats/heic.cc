#include <libheif/heif.h>

#include <memory>

#include "media/formats/formats.h"
#include "media/formats/shared_library.h"

namespace isoline::media {
namespace {

struct Libheif : SharedLibrary {
  Libheif() : SharedLibrary("HEIC", ISOLINE_SONAME_heif) { check(heif_init(nullptr)); }

  static void check(const heif_error& error) {
    if (error.code != heif_error_Ok)
      reject("it is a damaged or unsupported HEIC: {}", error.message);
  }

  ISOLINE_FUNCTION(heif_context_alloc);
  ISOLINE_FUNCTION(heif_context_free);
  ISOLINE_FUNCTION(heif_context_get_primary_image_handle);
  ISOLINE_FUNCTION(heif_context_read_from_memory_without_copy);
  ISOLINE_FUNCTION(heif_context_set_max_decoding_threads);
  ISOLINE_FUNCTION(heif_context_set_maximum_image_size_limit);
  ISOLINE_FUNCTION(heif_decode_image);
  ISOLINE_FUNCTION(heif_image_get_bits_per_pixel);
  ISOLINE_FUNCTION(heif_image_get_height);
  ISOLINE_FUNCTION(heif_image_get_plane_readonly);
  ISOLINE_FUNCTION(heif_image_get_width);
  ISOLINE_FUNCTION(heif_image_handle_get_height);
  ISOLINE_FUNCTION(heif_image_handle_get_width);
  ISOLINE_FUNCTION(heif_image_handle_release);
  ISOLINE_FUNCTION(heif_image_release);
  ISOLINE_FUNCTION(heif_init);
};

Size size_from(int width, int height) {
  return {static_cast<size_t>(std::max(width, 0)), static_cast<size_t>(std::max(height, 0))};
}

}  // namespace

// libheif joins a phone's tiles, and turns the image upright.
Image decode_heic(std::string_view bytes, Colour background) {
  const auto& lib = loaded<Libheif>();
  const std::unique_ptr<heif_context, decltype(&heif_context_free)> file(lib.heif_context_alloc(),
                                                                         lib.heif_context_free);
  lib.heif_context_set_max_decoding_threads(file.get(), 0);
  Libheif::check(lib.heif_context_read_from_memory_without_copy(file.get(), bytes.data(),
                                                                bytes.size(), nullptr));
  heif_image_handle* primary = nullptr;
  Libheif::check(lib.heif_context_get_primary_image_handle(file.get(), &primary));
  const std::shared_ptr<heif_image_handle> handle(primary, lib.heif_image_handle_release);
  Image image(size_from(lib.heif_image_handle_get_width(primary),
                        lib.heif_image_handle_get_height(primary)));

  // The grid need not be of the size that the header gives.
  constexpr size_t kLongestSide = 16'384;
  constexpr size_t kTileSide = 1024;
  const size_t side = std::min(std::max(image.size.width, image.size.height), kLongestSide);
  lib.heif_context_set_maximum_image_size_limit(file.get(), static_cast<int>(side + kTileSide));
  heif_image* decoded = nullptr;
  Libheif::check(lib.heif_decode_image(primary, &decoded, heif_colorspace_RGB,
                                       heif_chroma_interleaved_RGBA, nullptr));
  const std::shared_ptr<heif_image> pixels(decoded, lib.heif_image_release);
  constexpr heif_channel kAll = heif_channel_interleaved;
  int stride = 0;
  const uint8_t* rgba = lib.heif_image_get_plane_readonly(decoded, kAll, &stride);
  if (rgba == nullptr || lib.heif_image_get_bits_per_pixel(decoded, kAll) != 32 ||
      size_from(lib.heif_image_get_width(decoded, kAll),
                lib.heif_image_get_height(decoded, kAll)) != image.size) {
    reject("it is a damaged HEIC: its pixels are not those that its header describes");
  }
  for (size_t y = 0; y < image.size.height; ++y) {
    for (size_t x = 0; x < image.size.width; ++x)
      composite(rgba + y * stride + 4 * x, background, image.at(x, y));
  }
  return image;
}

}  // namespace isoline::media
