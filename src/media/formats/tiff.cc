#include <tiffio.h>

#include <cstring>
#include <memory>
#include <span>

#include "base/arithmetic.h"
#include "base/cancellation.h"
#include "media/formats/byte_stream.h"
#include "media/formats/formats.h"
#include "media/formats/shared_library.h"

namespace isoline::media {
namespace {

constexpr size_t kMaxTiffSamples = 5;                     // Four inks and alpha.
constexpr size_t kMaxTiffOverhang = size_t{2048} * 2048;  // In pixels, beyond as many again.

struct Libtiff : SharedLibrary {
  Libtiff() : SharedLibrary("TIFF", ISOLINE_SONAME_tiff) {
    TIFFSetErrorHandler(nullptr);
    TIFFSetWarningHandler(nullptr);
  }

  ISOLINE_FUNCTION(TIFFClientOpen);
  ISOLINE_FUNCTION(TIFFClose);
  ISOLINE_FUNCTION(TIFFComputeStrip);
  ISOLINE_FUNCTION(TIFFComputeTile);
  ISOLINE_FUNCTION(TIFFGetFieldDefaulted);
  ISOLINE_FUNCTION(TIFFIsTiled);
  ISOLINE_FUNCTION(TIFFReadEncodedStrip);
  ISOLINE_FUNCTION(TIFFReadEncodedTile);
  ISOLINE_FUNCTION(TIFFReadRGBAImageOriented);
  ISOLINE_FUNCTION(TIFFSetErrorHandler);
  ISOLINE_FUNCTION(TIFFSetField);
  ISOLINE_FUNCTION(TIFFSetWarningHandler);
};

// The first page. libtiff decompresses it, but its own conversion to RGB differs from Pillow's for
// inks, alpha and 16 bits, and cannot turn an image.
class TiffReader {
 public:
  explicit TiffReader(std::string_view bytes) : stream_{bytes} {
    const auto read = [](void* stream, void* out, tmsize_t count) {
      return static_cast<tmsize_t>(ByteStream::of(stream).read(out, count));
    };
    const auto seek = [](void* opaque, toff_t offset, int whence) -> toff_t {
      ByteStream& stream = ByteStream::of(opaque);
      if (whence != SEEK_SET) offset += whence == SEEK_CUR ? stream.position : stream.bytes.size();
      return stream.position = offset;
    };
    const auto size = [](void* stream) -> toff_t { return ByteStream::of(stream).bytes.size(); };
    const auto write = [](void* /*stream*/, void* /*in*/, tmsize_t /*count*/) -> tmsize_t {
      return -1;
    };
    const auto close = [](void* /*stream*/) { return 0; };
    file_.reset(
        lib_.TIFFClientOpen("", "rm", &stream_, read, write, seek, close, size, nullptr, nullptr));
    check(file_ != nullptr);
  }

  Image read(Colour background) {
    Image image({field<uint32_t>(TIFFTAG_IMAGEWIDTH), field<uint32_t>(TIFFTAG_IMAGELENGTH)});
    const auto orientation = field<uint16_t>(TIFFTAG_ORIENTATION);
    read_format();
    const Size block = block_size(image.size);
    if (photometric_ == PHOTOMETRIC_YCBCR) {
      composite(read_as_rgba(image.size, orientation).data(), background, image);
    } else {
      const std::vector<uint8_t> samples = read_samples(image.size, block);
      for (size_t i = 0; i < image.size.area(); ++i)
        composite(rgba_of(&samples[i * samples_]).data(), background, &image.pixels[3 * i]);
    }
    return upright(std::move(image), orientation);
  }

 private:
  static void check(bool holds) {
    if (!holds) reject("it is a damaged or unsupported TIFF");
  }

  template <typename T>
  T field(uint32_t tag) const {
    T value{};
    lib_.TIFFGetFieldDefaulted(file_.get(), tag, &value);
    return value;
  }

  void read_format() {
    bits_ = field<uint16_t>(TIFFTAG_BITSPERSAMPLE);
    samples_ = field<uint16_t>(TIFFTAG_SAMPLESPERPIXEL);
    photometric_ = field<uint16_t>(TIFFTAG_PHOTOMETRIC);
    if (photometric_ == PHOTOMETRIC_YCBCR &&
        field<uint16_t>(TIFFTAG_COMPRESSION) == COMPRESSION_JPEG &&
        field<uint16_t>(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_CONTIG) {
      check(lib_.TIFFSetField(file_.get(), TIFFTAG_JPEGCOLORMODE, JPEGCOLORMODE_RGB) != 0);
      photometric_ = PHOTOMETRIC_RGB;
    }
    // By photometric interpretation: two greys, RGB, a palette, a mask, inks and YCbCr.
    constexpr std::array<size_t, 7> kColours{1, 1, 3, 1, 0, 4, 3};
    colours_ = photometric_ < kColours.size() ? kColours[photometric_] : 0;
    const bool has_palette = photometric_ == PHOTOMETRIC_PALETTE;
    if (colours_ == 0 || samples_ < colours_ || samples_ > kMaxTiffSamples ||
        !std::has_single_bit(bits_) || bits_ > (has_palette ? 8 : 16) ||
        field<uint16_t>(TIFFTAG_SAMPLEFORMAT) != SAMPLEFORMAT_UINT) {
      reject(
          "it is a TIFF with {} samples of {} bits in colour space {}; only whole, unsigned "
          "grey, RGB, YCbCr, CMYK or palette levels of up to 16 bits are supported",
          samples_, bits_, photometric_);
    }
    if (has_palette) {
      check(lib_.TIFFGetFieldDefaulted(file_.get(), TIFFTAG_COLORMAP, palette_.data(), &palette_[1],
                                       &palette_[2]) != 0);
    }
    uint16_t extras = 0;
    const uint16_t* kinds = nullptr;
    lib_.TIFFGetFieldDefaulted(file_.get(), TIFFTAG_EXTRASAMPLES, &extras, &kinds);
    if (samples_ > colours_) alpha_ = extras > 0 ? kinds[0] : EXTRASAMPLE_UNASSALPHA;
  }

  bool is_tiled() const { return lib_.TIFFIsTiled(file_.get()) != 0; }

  Size block_size(Size image) const {
    const size_t strip_rows = std::min<size_t>(field<uint32_t>(TIFFTAG_ROWSPERSTRIP), image.height);
    const Size block =
        is_tiled() ? Size{field<uint32_t>(TIFFTAG_TILEWIDTH), field<uint32_t>(TIFFTAG_TILELENGTH)}
                   : Size{image.width, strip_rows};
    check(block.area() > 0 && block.area() <= kMaxPixels &&
          round_up(image.width, block.width) * round_up(image.height, block.height) <=
              2 * image.area() + kMaxTiffOverhang);
    return block;
  }

  // As it is stored, since libtiff flips an image only to reach another orientation.
  std::vector<uint8_t> read_as_rgba(Size size, int orientation) const {
    std::vector<uint8_t> rgba(4 * size.area());
    check(lib_.TIFFReadRGBAImageOriented(file_.get(), static_cast<uint32_t>(size.width),
                                         static_cast<uint32_t>(size.height),
                                         reinterpret_cast<uint32_t*>(rgba.data()), orientation,
                                         /*stop_on_error=*/1) != 0);
    return rgba;
  }

  // A byte for each, pixel by pixel.
  std::vector<uint8_t> read_samples(Size size, Size block) const {
    const bool is_planar = field<uint16_t>(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE;
    const size_t together = is_planar ? 1 : samples_;
    const size_t stride = ceil_div(block.width * together * bits_, 8);
    std::vector<uint8_t> stored(stride * block.height);
    std::vector<uint8_t> samples(size.area() * samples_);
    const auto copy_block = [&](size_t left, size_t top, uint16_t plane) {
      const size_t rows = std::min(block.height, size.height - top);
      const size_t count = std::min(block.width, size.width - left) * together;
      read_block(static_cast<uint32_t>(left), static_cast<uint32_t>(top), plane,
                 std::span(stored).first(rows * stride));
      for (size_t y = 0; y < rows; ++y) {
        throw_if_cancelled();
        uint8_t* out = &samples[((top + y) * size.width + left) * samples_ + plane];
        for (size_t i = 0; i < count; ++i)
          out[i * (is_planar ? samples_ : 1)] = sample_at(&stored[y * stride], i);
      }
    };
    for (uint16_t plane = 0; plane < static_cast<uint16_t>(samples_ / together); ++plane) {
      for (size_t top = 0; top < size.height; top += block.height) {
        for (size_t left = 0; left < size.width; left += block.width) copy_block(left, top, plane);
      }
    }
    return samples;
  }

  void read_block(uint32_t left, uint32_t top, uint16_t plane, std::span<uint8_t> out) const {
    TIFF* file = file_.get();
    const auto read = is_tiled() ? lib_.TIFFReadEncodedTile : lib_.TIFFReadEncodedStrip;
    const uint32_t index = is_tiled() ? lib_.TIFFComputeTile(file, left, top, 0, plane)
                                      : lib_.TIFFComputeStrip(file, top, plane);
    check(read(file, index, out.data(), std::ssize(out)) == std::ssize(out));
  }

  uint8_t sample_at(const uint8_t* row, size_t index) const {
    if (bits_ == 8) return row[index];
    if (bits_ == 16) return row[2 * index + 1];  // The upper byte, in the host's order by now.
    const unsigned largest = (1U << bits_) - 1;
    const unsigned value = row[index * bits_ / 8] >> (8 - bits_ - index * bits_ % 8) & largest;
    return static_cast<uint8_t>(photometric_ == PHOTOMETRIC_PALETTE ? value
                                                                    : value * 255 / largest);
  }

  std::array<uint8_t, 4> rgba_of(const uint8_t* samples) const {
    const uint8_t alpha = alpha_ == EXTRASAMPLE_UNSPECIFIED ? 255 : samples[colours_];
    std::array<uint8_t, 4> rgba{0, 0, 0, alpha};
    for (size_t c = 0; c < 3; ++c) {
      unsigned level = samples[colours_ == 1 ? 0 : c];
      if (photometric_ == PHOTOMETRIC_MINISWHITE) level = 255 - level;
      if (photometric_ == PHOTOMETRIC_PALETTE) level = palette_[c][level] >> 8U;
      if (photometric_ == PHOTOMETRIC_SEPARATED) level = level_under(level, samples[3]);
      if (alpha_ == EXTRASAMPLE_ASSOCALPHA && alpha > 0)
        level = std::min(level * 255 / alpha, 255U);
      rgba[c] = static_cast<uint8_t>(level);
    }
    return rgba;
  }

  const Libtiff& lib_ = loaded<Libtiff>();
  ByteStream stream_;
  std::unique_ptr<TIFF, decltype(&TIFFClose)> file_{nullptr, lib_.TIFFClose};
  size_t bits_ = 0;
  size_t samples_ = 0;
  size_t colours_ = 0;  // Of those.
  size_t photometric_ = 0;
  unsigned alpha_ = EXTRASAMPLE_UNSPECIFIED;
  std::array<const uint16_t*, 3> palette_{};
};

}  // namespace

Image decode_tiff(std::string_view bytes, Colour background) {
  return TiffReader(bytes).read(background);
}

}  // namespace isoline::media
