#include <avif/avif.h>

#include <memory>

#include "media/formats/formats.h"
#include "media/formats/shared_library.h"

namespace isoline::media {
namespace {

struct Libavif : SharedLibrary {
  Libavif() : SharedLibrary("AVIF", ISOLINE_SONAME_avif) {}

  void check(avifResult result) const {
    if (result != AVIF_RESULT_OK)
      reject("it is a damaged or unsupported AVIF: {}", avifResultToString(result));
  }

  ISOLINE_FUNCTION(avifDecoderCreate);
  ISOLINE_FUNCTION(avifDecoderDestroy);
  ISOLINE_FUNCTION(avifDecoderNextImage);
  ISOLINE_FUNCTION(avifDecoderParse);
  ISOLINE_FUNCTION(avifDecoderSetIOMemory);
  ISOLINE_FUNCTION(avifImageYUVToRGB);
  ISOLINE_FUNCTION(avifRGBImageSetDefaults);
  ISOLINE_FUNCTION(avifResultToString);
};

// As EXIF would say it. The format turns an image anticlockwise, and then mirrors it.
unsigned avif_orientation(const avifImage& image) {
  constexpr std::array<std::array<unsigned, 4>, 3> kByMirrorAndTurns{
      {{1, 8, 3, 6}, {4, 5, 2, 7}, {2, 7, 4, 5}}};
  const auto& [axis] = image.imir;  // Its name differs between releases.
  const bool is_mirrored = (image.transformFlags & AVIF_TRANSFORM_IMIR) != 0;
  const bool is_turned = (image.transformFlags & AVIF_TRANSFORM_IROT) != 0;
  return kByMirrorAndTurns[is_mirrored ? 1 + axis % 2 : 0][is_turned ? image.irot.angle % 4 : 0];
}

}  // namespace

Image decode_avif(std::string_view bytes, Colour background) {
  const auto& lib = loaded<Libavif>();
  const std::unique_ptr<avifDecoder, decltype(&avifDecoderDestroy)> decoder(lib.avifDecoderCreate(),
                                                                            lib.avifDecoderDestroy);
  decoder->strictFlags = AVIF_STRICT_DISABLED;  // As in browsers.
  decoder->imageDimensionLimit = 0;
  lib.check(lib.avifDecoderSetIOMemory(
      decoder.get(), reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()));
  lib.check(lib.avifDecoderParse(decoder.get()));
  const avifImage& stored = *decoder->image;
  Image image({stored.width, stored.height});
  decoder->imageSizeLimit = kMaxPixels;  // A frame need not be of the size that the header gives.
  lib.check(lib.avifDecoderNextImage(decoder.get()));
  if (Size{stored.width, stored.height} != image.size) lib.check(AVIF_RESULT_ISPE_SIZE_MISMATCH);

  std::vector<uint8_t> rgba(4 * image.size.area());
  avifRGBImage converted{};
  lib.avifRGBImageSetDefaults(&converted, &stored);
  converted.depth = 8;
  converted.pixels = rgba.data();
  converted.rowBytes = 4 * stored.width;
  lib.check(lib.avifImageYUVToRGB(&stored, &converted));
  composite(rgba.data(), background, image);
  return upright(std::move(image), avif_orientation(stored));
}

}  // namespace isoline::media
