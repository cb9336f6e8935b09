#include <gif_lib.h>

#include <algorithm>
#include <memory>

#include "base/error.h"
#include "media/formats/formats.h"

namespace isoline::media {
namespace {

[[noreturn]] void refuse(int error) {
  const char* message = GifErrorString(error);
  reject("it is a damaged GIF: {}", message != nullptr ? message : "it holds no image");
}

int take_bytes(GifFileType* gif, GifByteType* out, int wanted) {
  auto& rest = *static_cast<std::string_view*>(gif->UserData);
  const size_t count = rest.copy(reinterpret_cast<char*>(out), static_cast<size_t>(wanted));
  rest.remove_prefix(count);
  return static_cast<int>(count);
}

// Reads up to the first frame's pixels, and returns which of its colours is transparent.
int find_frame(GifFileType& gif) {
  GraphicsControlBlock control{.TransparentColor = NO_TRANSPARENT_COLOR};
  for (GifRecordType type{}; DGifGetRecordType(&gif, &type) == GIF_OK;) {
    if (type == IMAGE_DESC_RECORD_TYPE && DGifGetImageDesc(&gif) == GIF_OK) {
      return control.TransparentColor;
    }
    int code = 0;
    GifByteType* block = nullptr;
    if (type != EXTENSION_RECORD_TYPE || DGifGetExtension(&gif, &code, &block) != GIF_OK) break;
    if (code == GRAPHICS_EXT_FUNC_CODE && block != nullptr) {
      DGifExtensionToGCB(block[0], block + 1, &control);
    }
    while (block != nullptr) {
      if (DGifGetExtensionNext(&gif, &block) != GIF_OK) refuse(gif.Error);
    }
  }
  refuse(gif.Error);
}

// The rows in the order in which they are stored.
std::vector<size_t> rows_of(const GifImageDesc& frame) {
  using Passes = std::vector<std::pair<int, int>>;  // The first row of each, and the step.
  std::vector<size_t> rows;
  for (const auto& [first, step] :
       frame.Interlace ? Passes{{0, 8}, {4, 8}, {2, 4}, {1, 2}} : Passes{{0, 1}}) {
    for (int y = first; y < frame.Height; y += step) rows.push_back(frame.Top + y);
  }
  return rows;
}

}  // namespace

Image decode_gif(std::string_view bytes, Colour background) {
  int error = 0;
  const auto close = [](GifFileType* file) { DGifCloseFile(file, nullptr); };
  const std::unique_ptr<GifFileType, decltype(close)> gif(DGifOpen(&bytes, take_bytes, &error));
  if (!gif) refuse(error);
  const int transparent = find_frame(*gif);
  const GifImageDesc& frame = gif->Image;
  Image image({static_cast<size_t>(std::max(gif->SWidth, frame.Left + frame.Width)),
               static_cast<size_t>(std::max(gif->SHeight, frame.Top + frame.Height))});
  for (size_t i = 0; i < image.pixels.size(); ++i) image.pixels[i] = background[i % 3];

  const ColorMapObject* palette = frame.ColorMap != nullptr ? frame.ColorMap : gif->SColorMap;
  if (palette == nullptr || frame.Width == 0) refuse(D_GIF_ERR_NO_COLOR_MAP);
  std::vector<GifPixelType> line(frame.Width);
  for (const size_t y : rows_of(frame)) {
    if (DGifGetLine(gif.get(), line.data(), frame.Width) != GIF_OK) refuse(gif->Error);
    for (size_t x = 0; x < line.size(); ++x) {
      if (line[x] == transparent) continue;
      const auto [red, green, blue] =
          line[x] < palette->ColorCount ? palette->Colors[line[x]] : GifColorType{};
      std::ranges::copy(Colour{red, green, blue}, image.at(frame.Left + x, y));
    }
  }
  return image;
}

}  // namespace isoline::media
