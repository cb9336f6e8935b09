#include <openjpeg.h>

#include <cmath>
#include <memory>
#include <span>

#include "base/arithmetic.h"
#include "base/cancellation.h"
#include "media/formats/byte_stream.h"
#include "media/formats/formats.h"
#include "media/formats/shared_library.h"

namespace isoline::media {
namespace {

struct OpenJpeg : SharedLibrary {
  OpenJpeg() : SharedLibrary("JPEG 2000", ISOLINE_SONAME_openjp2) {}

  static void check(bool holds) {
    throw_if_cancelled();
    if (!holds) reject("it is a damaged or unsupported JPEG 2000");
  }

  std::shared_ptr<opj_stream_t> open(ByteStream& source) const {
    std::shared_ptr<opj_stream_t> stream(opj_stream_default_create(OPJ_TRUE), opj_stream_destroy);
    opj_stream_set_user_data(stream.get(), &source, nullptr);
    opj_stream_set_user_data_length(stream.get(), source.bytes.size());
    opj_stream_set_read_function(stream.get(), [](void* out, size_t wanted, void* opaque) {
      const size_t count = ByteStream::of(opaque).read(out, wanted);
      return count > 0 && !CancellationScope::is_cancelled() ? count : SIZE_MAX;
    });
    opj_stream_set_skip_function(stream.get(), [](OPJ_OFF_T count, void* opaque) {
      ByteStream::of(opaque).position += count;
      return count;
    });
    opj_stream_set_seek_function(stream.get(), [](OPJ_OFF_T position, void* opaque) {
      ByteStream::of(opaque).position = position;
      return OPJ_TRUE;
    });
    return stream;
  }

  ISOLINE_FUNCTION(opj_create_decompress);
  ISOLINE_FUNCTION(opj_decode);
  ISOLINE_FUNCTION(opj_destroy_codec);
  ISOLINE_FUNCTION(opj_image_destroy);
  ISOLINE_FUNCTION(opj_read_header);
  ISOLINE_FUNCTION(opj_set_default_decoder_parameters);
  ISOLINE_FUNCTION(opj_setup_decoder);
  ISOLINE_FUNCTION(opj_stream_default_create);
  ISOLINE_FUNCTION(opj_stream_destroy);
  ISOLINE_FUNCTION(opj_stream_set_read_function);
  ISOLINE_FUNCTION(opj_stream_set_seek_function);
  ISOLINE_FUNCTION(opj_stream_set_skip_function);
  ISOLINE_FUNCTION(opj_stream_set_user_data);
  ISOLINE_FUNCTION(opj_stream_set_user_data_length);
};

// OpenJPEG takes memory for every tile and code block that the headers describe, however small the
// file, so those are counted first.
class Codestream {
 public:
  explicit Codestream(std::string_view file) {
    const size_t box = file.starts_with('\xFF') ? 0 : file.find("jp2c\xFF\x4F\xFF\x51");
    OpenJpeg::check(box != file.npos);
    bytes_ = file.substr(box == 0 ? 0 : box + 4);
  }

  Image blank_image() const {
    constexpr size_t kMaxTiles = 4096;
    const Size grid{number(8, 4), number(12, 4)};
    const Size tile{number(24, 4), number(28, 4)};
    OpenJpeg::check(number(16, 4) < grid.width && number(20, 4) < grid.height && tile.area() > 0 &&
                    components() <= 4);
    Image image({grid.width - number(16, 4), grid.height - number(20, 4)});
    if (ceil_div(grid.width, tile.width) * ceil_div(grid.height, tile.height) > kMaxTiles)
      reject("it has more than {} tiles", kMaxTiles);
    check_coding_styles(image.size.area());
    return image;
  }

 private:
  enum Marker : uint16_t { kCod = 0xFF52, kCoc = 0xFF53, kSot = 0xFF90, kSod = 0xFF93 };

  size_t components() const { return number(40, 2); }

  size_t number(size_t at, size_t count) const {
    OpenJpeg::check(at + count <= bytes_.size());
    size_t value = 0;
    for (const char byte : bytes_.substr(at, count))
      value = value << 8U | static_cast<uint8_t>(byte);
    return value;
  }

  void check_coding_styles(size_t pixels) const {
    size_t tile_end = 0;
    for (size_t at = 2; at + 4 <= bytes_.size();) {
      const size_t marker = number(at, 2);
      if (marker == kCod) check_blocks(pixels, number(at + 4, 1), at + 9);
      if (marker == kCoc) check_blocks(pixels, number(at + 5, 1), at + 6);
      if (marker == kSot) tile_end = at + number(at + 6, 4);
      if (marker == kSod && tile_end <= at) return;  // The last tile may run to the end.
      at = marker == kSod ? tile_end : at + 2 + number(at + 2, 2);
    }
  }

  // A precinct may cut blocks smaller still. Each level has a quarter of the next one's pixels.
  void check_blocks(size_t pixels, size_t style, size_t at) const {
    constexpr size_t kMaxBlocks = size_t{1} << 20U;
    const size_t levels = number(at, 1);
    const size_t block_bits = number(at + 1, 1) % 16 + number(at + 2, 1) % 16 + 4;
    size_t blocks = 0;
    for (size_t level = levels + 1; level-- > 0; pixels /= 4) {
      const size_t precinct = style % 2 == 1 ? number(at + 5 + level, 1) : 0xFF;
      const size_t precinct_bits = std::max<size_t>(precinct / 16 + precinct % 16, 2) - 2;
      blocks += components() * pixels >> std::min(block_bits, precinct_bits);
    }
    if (blocks > kMaxBlocks) reject("it has more than {} code blocks", kMaxBlocks);
  }

  std::string_view bytes_;
};

// A component may be subsampled, signed, and of any depth.
uint8_t level_at(const opj_image_comp_t& component, size_t x, size_t y) {
  const size_t column = std::min<size_t>(x / component.dx, component.w - 1);
  const size_t row = std::min<size_t>(y / component.dy, component.h - 1);
  const int64_t largest = (int64_t{1} << component.prec) - 1;
  const int64_t value = std::clamp<int64_t>(
      component.data[row * component.w + column] + (component.sgnd != 0 ? largest / 2 + 1 : 0), 0,
      largest);
  return static_cast<uint8_t>(component.prec >= 8 ? value >> (component.prec - 8)
                                                  : value * 255 / largest);
}

std::array<uint8_t, 4> rgba_at(const opj_image_t& image, size_t x, size_t y) {
  std::array<uint8_t, 4> levels{0, 0, 0, 255};
  for (size_t c = 0; c < image.numcomps; ++c) levels[c] = level_at(image.comps[c], x, y);
  const auto [first, second, third, fourth] = levels;
  if (image.numcomps < 3) return {first, first, first, image.numcomps == 2 ? second : fourth};
  if (image.color_space == OPJ_CLRSPC_CMYK && image.numcomps == 4)
    return {level_under(first, fourth), level_under(second, fourth), level_under(third, fourth),
            255};
  if (image.color_space != OPJ_CLRSPC_SYCC) return levels;
  const auto mix = [luma = first, blue = second - 128, red = third - 128](double of_blue,
                                                                          double of_red) {
    return static_cast<uint8_t>(
        std::clamp(std::lround(luma + of_blue * blue + of_red * red), 0L, 255L));
  };
  return {mix(0, 1.402), mix(-0.344136, -0.714136), mix(1.772, 0), fourth};
}

}  // namespace

Image decode_jpeg2000(std::string_view bytes, Colour background) {
  const auto& lib = loaded<OpenJpeg>();
  Image image = Codestream(bytes).blank_image();
  ByteStream source{bytes};
  const std::shared_ptr<opj_stream_t> stream = lib.open(source);
  const std::shared_ptr<opj_codec_t> codec(
      lib.opj_create_decompress(bytes.starts_with('\xFF') ? OPJ_CODEC_J2K : OPJ_CODEC_JP2),
      lib.opj_destroy_codec);
  opj_dparameters_t parameters{};
  lib.opj_set_default_decoder_parameters(&parameters);
  OpenJpeg::check(lib.opj_setup_decoder(codec.get(), &parameters) != 0);
  opj_image_t* stored = nullptr;
  const bool has_header = lib.opj_read_header(stream.get(), codec.get(), &stored) != 0;
  const std::shared_ptr<opj_image_t> owned(stored, lib.opj_image_destroy);
  OpenJpeg::check(has_header &&
                  Size{stored->x1 - stored->x0, stored->y1 - stored->y0} == image.size);

  // A palette becomes components only now.
  OpenJpeg::check(lib.opj_decode(codec.get(), stream.get(), stored) != 0 && stored->numcomps <= 4);
  for (const opj_image_comp_t& component : std::span(stored->comps, stored->numcomps)) {
    OpenJpeg::check(component.data != nullptr && component.w > 0 && component.h > 0 &&
                    component.prec > 0 && component.prec < 32);
  }
  for (size_t y = 0; y < image.size.height; ++y) {
    throw_if_cancelled();
    for (size_t x = 0; x < image.size.width; ++x)
      composite(rgba_at(*stored, x, y).data(), background, image.at(x, y));
  }
  return image;
}

}  // namespace isoline::media
