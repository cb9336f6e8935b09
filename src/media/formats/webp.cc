#include <webp/demux.h>

#include <memory>

#include "base/error.h"
#include "media/formats/formats.h"

namespace isoline::media {

// The decoder of animations takes still images too.
Image decode_webp(std::string_view bytes, Colour background) {
  constexpr const char* kDamaged = "it is a damaged WebP";
  const WebPData data{reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
  int width = 0;
  int height = 0;
  if (WebPGetInfo(data.bytes, data.size, &width, &height) == 0) reject(kDamaged);
  Image image({static_cast<size_t>(width), static_cast<size_t>(height)});

  const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> decoder(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  WebPAnimInfo canvas{};
  uint8_t* rgba = nullptr;
  int time = 0;
  if (!decoder || WebPAnimDecoderGetInfo(decoder.get(), &canvas) == 0 ||
      Size{canvas.canvas_width, canvas.canvas_height} != image.size ||
      WebPAnimDecoderGetNext(decoder.get(), &rgba, &time) == 0) {
    reject(kDamaged);
  }
  composite(rgba, background, image);

  const auto chunk = [&](const char* name) -> std::string_view {
    WebPChunkIterator found{};
    if (WebPDemuxGetChunk(WebPAnimDecoderGetDemuxer(decoder.get()), name, 1, &found) == 0) {
      return {};
    }
    const WebPData contents = found.chunk;  // It lies in `bytes`.
    WebPDemuxReleaseChunkIterator(&found);
    return {reinterpret_cast<const char*>(contents.bytes), contents.size};
  };
  return upright(std::move(image), orientation_in(chunk("EXIF"), chunk("XMP ")));
}

}  // namespace isoline::media
