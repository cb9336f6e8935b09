#include <cstdio>  // jpeglib.h needs it first.

// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include <algorithm>
#include <csetjmp>

#include "base/cancellation.h"
#include "base/error.h"
#include "media/formats/formats.h"

namespace isoline::media {
namespace {

// Each scan of a progressive file can cost a pass over all its pixels. Encoders write about ten.
constexpr int kMaxScans = 100;

class Decoder {
 public:
  Decoder() {
    info.err = jpeg_std_error(&errors_);
    info.client_data = this;
    errors_.error_exit = give_up;
    // Cameras write files with harmless flaws. But libjpeg also only warns of missing pixels.
    errors_.emit_message = [](j_common_ptr common, int /*level*/) {
      const int code = common->err->msg_code;
      if (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER) give_up(common);
    };
    call([&] { jpeg_create_decompress(&info); });
    progress_.progress_monitor = [](j_common_ptr common) {
      auto* self = static_cast<Decoder*>(common->client_data);
      if (self->info.input_scan_number > kMaxScans || CancellationScope::is_cancelled())
        give_up(common);
    };
    info.progress = &progress_;
  }
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  ~Decoder() { jpeg_destroy_decompress(&info); }

  // libjpeg leaves an error by a jump, so `action` must own nothing that has a destructor.
  template <typename Action>
  void call(const Action& action) {
    if (setjmp(escape_) == 0) return action();  // NOLINT(cert-err52-cpp)
    throw_if_cancelled();
    if (info.input_scan_number > kMaxScans) reject("it has more than {} scans", kMaxScans);
    std::array<char, JMSG_LENGTH_MAX> message{};
    errors_.format_message(reinterpret_cast<j_common_ptr>(&info), message.data());
    reject("it is a damaged or unsupported JPEG: {}", message.data());
  }

  jpeg_decompress_struct info{};

 private:
  [[noreturn]] static void give_up(j_common_ptr common) {
    std::longjmp(static_cast<Decoder*>(common->client_data)->escape_, 1);  // NOLINT(cert-err52-cpp)
  }

  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf escape_{};
};

// libjpeg could keep the segments for us, but in time quadratic in their number.
unsigned jpeg_orientation(std::string_view bytes) {
  constexpr uint8_t kStartOfScan = 0xDA;
  const auto byte = [&](size_t at) { return static_cast<uint8_t>(bytes[at]); };
  std::string_view exif;
  std::string_view xmp;
  for (size_t at = 2; at + 4 <= bytes.size();) {
    if (byte(at) != 0xFF || byte(at + 1) == 0xFF || byte(at + 1) == 0) {
      ++at;
      continue;
    }
    if (byte(at + 1) == kStartOfScan) break;
    const size_t length = std::max(byte(at + 2) * 256 + byte(at + 3), 2);
    const std::string_view data = bytes.substr(at + 4, length - 2);
    if (byte(at + 1) == JPEG_APP0 + 1) {
      if (exif.empty() && data.starts_with("Exif")) exif = data;
      if (data.starts_with("http://ns.adobe.com/xap/1.0/")) xmp = data;
    }
    at += 2 + length;
  }
  return orientation_in(exif, xmp);
}

}  // namespace

Image decode_jpeg(std::string_view bytes) {
  Decoder decoder;
  jpeg_decompress_struct& info = decoder.info;
  decoder.call([&] {
    jpeg_mem_src(&info, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_read_header(&info, TRUE);
  });
  Image image({info.image_width, info.image_height});
  const bool has_inks = info.num_components == 4;
  info.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
  decoder.call([&] { jpeg_start_decompress(&info); });

  std::vector<uint8_t> inks(4 * image.size.width);
  for (size_t y = 0; y < image.size.height; ++y) {
    uint8_t* row = has_inks ? inks.data() : image.at(0, y);
    decoder.call([&] { jpeg_read_scanlines(&info, &row, 1); });
    // Adobe's programs, and so all others, store inks inverted.
    for (size_t x = 0; has_inks && x < image.size.width; ++x) {
      for (size_t c = 0; c < 3; ++c)
        image.at(x, y)[c] = scale_level(inks[4 * x + c], inks[4 * x + 3]);
    }
  }
  return upright(std::move(image), jpeg_orientation(bytes));
}

}  // namespace isoline::media
