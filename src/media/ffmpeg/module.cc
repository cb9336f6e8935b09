// libisoline-ffmpeg.so, the only code that calls FFmpeg.

extern "C" {
#include <libavcodec/avcodec.h>
#include <libavformat/avformat.h>
#include <libswscale/swscale.h>
}

#include <algorithm>
#include <memory>

#include "base/error.h"
#include "base/module.h"
#include "media/ffmpeg/video_decoder.h"

namespace isoline::media {
namespace {

// None of these names other files or addresses to read, as a playlist does.
constexpr const char* kContainers = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif";
constexpr int kBufferBytes = 1 << 16;

using GoOn = VideoDecoder::GoOn;

template <typename T>
using Owned = std::unique_ptr<T, std::function<void(T*)>>;

template <typename T>
Owned<T> own(T* object, void (*release)(T**)) {
  if (object == nullptr) throw std::bad_alloc();
  return {object, [release](T* held) { release(&held); }};
}

// The best video stream of a file in memory.
class Demuxer {
 public:
  Demuxer(std::string_view bytes, GoOn go_on) : bytes_(bytes), go_on_(go_on) {
    io_ = {avio_alloc_context(static_cast<uint8_t*>(av_malloc(kBufferBytes)), kBufferBytes, 0, this,
                              read, nullptr, seek),
           [](AVIOContext* io) {
             av_free(io->buffer);
             avio_context_free(&io);
           }};
    AVFormatContext* format = avformat_alloc_context();
    if (!io_ || format == nullptr) throw std::bad_alloc();
    format->pb = io_.get();
    format->format_whitelist = av_strdup(kContainers);
    format->protocol_whitelist = av_strdup("none");
    if (avformat_open_input(&format, nullptr, nullptr, nullptr) < 0) {
      reject("it is not a whole MP4, MOV, WebM, Matroska, AVI, MPEG, FLV, Ogg, WMV or GIF video");
    }
    format_ = own(format, avformat_close_input);
    // Probing would run decoders, and cannot give a limit on pixels to those of streams that it
    // finds on the way, as in FLV and MPEG. So it is allowed none.
    format->codec_whitelist = av_strdup("none");
    check(avformat_find_stream_info(format, nullptr));
    const int index = av_find_best_stream(format, AVMEDIA_TYPE_VIDEO, -1, -1, &codec, 0);
    check(index);
    stream = format->streams[index];
  }
  Demuxer(const Demuxer&) = delete;
  Demuxer& operator=(const Demuxer&) = delete;
  ~Demuxer() = default;

  // Null at the end.
  const AVPacket* next() {
    do {
      go_on_();
      if (std::chrono::steady_clock::now() > deadline_) {
        reject("it takes more than {} s to read", kMaxVideoTime.count());
      }
      av_packet_unref(packet_.get());
      if (av_read_frame(format_.get(), packet_.get()) < 0) return nullptr;
    } while (packet_->stream_index != stream->index || packet_->size == 0);
    return packet_.get();
  }

  bool may_restart_its_clock() const { return (format_->iformat->flags & AVFMT_TS_DISCONT) != 0; }

  // As EXIF would say it. Phones store a portrait video on its side.
  unsigned orientation() const {
#if LIBAVFORMAT_VERSION_MAJOR < 61
// Release 60 deprecates this, before its replacement can be relied on.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    const uint8_t* matrix = av_stream_get_side_data(stream, AV_PKT_DATA_DISPLAYMATRIX, nullptr);
#else
    const AVPacketSideData* side =
        av_packet_side_data_get(stream->codecpar->coded_side_data,
                                stream->codecpar->nb_coded_side_data, AV_PKT_DATA_DISPLAYMATRIX);
    const uint8_t* matrix = side != nullptr ? side->data : nullptr;
#endif
    if (matrix == nullptr) return 1;
    // It takes (x, y) to (ax + cy, bx + dy).
    const auto* m = reinterpret_cast<const int32_t*>(matrix);
    const std::array<int64_t, 4> entries{m[0], m[1], m[3], m[4]};
    const auto [a, b, c, d] = entries;
    if (std::abs(a) >= std::abs(b)) return a < 0 ? (d < 0 ? 3 : 2) : (d < 0 ? 4 : 1);
    return b < 0 ? (c < 0 ? 7 : 8) : (c < 0 ? 6 : 5);
  }

  void check(int status) const {
    if (status >= 0) return;
    std::array<char, AV_ERROR_MAX_STRING_SIZE> message{};
    av_strerror(status, message.data(), message.size());
    reject("it is a damaged or unsupported video: {}", message.data());
  }

  const AVStream* stream = nullptr;
  const AVCodec* codec = nullptr;

 private:
  static int read(void* opaque, uint8_t* out, int wanted) {
    auto& self = *static_cast<Demuxer*>(opaque);
    const size_t count = self.bytes_.copy(reinterpret_cast<char*>(out), wanted, self.position_);
    self.position_ += count;
    return count > 0 ? static_cast<int>(count) : AVERROR_EOF;
  }

  static int64_t seek(void* opaque, int64_t offset, int whence) {
    auto& self = *static_cast<Demuxer*>(opaque);
    if (whence == AVSEEK_SIZE) return std::ssize(self.bytes_);
    if (whence != SEEK_SET || offset < 0 || offset > std::ssize(self.bytes_)) return -1;
    self.position_ = offset;
    return offset;
  }

  std::string_view bytes_;
  GoOn go_on_;
  size_t position_ = 0;
  std::chrono::steady_clock::time_point deadline_ =
      std::chrono::steady_clock::now() + kMaxVideoTime;
  Owned<AVIOContext> io_;
  Owned<AVFormatContext> format_;
  Owned<AVPacket> packet_ = own(av_packet_alloc(), av_packet_free);
};

// Measures a stream's length from its packets. They are not in the order in which they are shown,
// and some have no time.
class Timeline {
 public:
  explicit Timeline(const Demuxer& demuxer)
      : tick_(av_q2d(demuxer.stream->time_base)), may_restart_(demuxer.may_restart_its_clock()) {}

  void add(const AVPacket& packet) {
    constexpr double kLongestPause = 10;
    ++packets_;
    const int64_t ticks = may_restart_ || packet.pts == AV_NOPTS_VALUE ? packet.dts : packet.pts;
    if (ticks == AV_NOPTS_VALUE) return;
    const double time = static_cast<double>(ticks) * tick_;
    if (last_timed_ == 0 || (may_restart_ && (time < latest_ || time > latest_ + kLongestPause))) {
      earliest_ = latest_ = time;
    } else {
      steps_ += packets_ - last_timed_;
      span_ += std::max({time - latest_, earliest_ - time, 0.0});
    }
    if (time >= latest_) last_duration_ = static_cast<double>(packet.duration) * tick_;
    earliest_ = std::min(earliest_, time);
    latest_ = std::max(latest_, time);
    last_timed_ = packets_;
  }

  // Zero if it cannot be told.
  double seconds() const {
    if (span_ <= 0) return 0;
    const double step = span_ / static_cast<double>(steps_);
    return step * static_cast<double>(packets_ - 1) + std::max(step, last_duration_);
  }

 private:
  double tick_;
  bool may_restart_;
  size_t packets_ = 0;
  size_t last_timed_ = 0;  // Counting from one.
  double earliest_ = 0;    // These two are since the clock last started.
  double latest_ = 0;
  double last_duration_ = 0;
  double span_ = 0;
  size_t steps_ = 0;  // From one packet to the next, within the span.
};

// With the flags that make it the same on every CPU.
Image to_image(const Demuxer& demuxer, const AVFrame& frame) {
  constexpr int kUnit = 1 << 16;
  constexpr size_t kSlack = 64;  // Its vector code may write past the last pixel.
  Image image;
  image.size = {static_cast<size_t>(frame.width), static_cast<size_t>(frame.height)};
  const Owned<SwsContext> converter(
      sws_getContext(frame.width, frame.height, static_cast<AVPixelFormat>(frame.format),
                     frame.width, frame.height, AV_PIX_FMT_RGB24,
                     SWS_BICUBIC | SWS_ACCURATE_RND | SWS_BITEXACT | SWS_FULL_CHR_H_INT, nullptr,
                     nullptr, nullptr),
      sws_freeContext);
  if (!converter) reject("its kind of pixels is not supported");
  const int* matrix = sws_getCoefficients(frame.colorspace);
  sws_setColorspaceDetails(converter.get(), matrix, frame.color_range == AVCOL_RANGE_JPEG ? 1 : 0,
                           matrix, 1, 0, kUnit, kUnit);
  image.pixels.resize(3 * image.size.area() + kSlack);
  const std::array<uint8_t*, 4> planes{image.pixels.data()};
  const std::array<int, 4> strides{3 * frame.width};
  demuxer.check(sws_scale(converter.get(), frame.data, frame.linesize, 0, frame.height,
                          planes.data(), strides.data()));
  image.pixels.resize(image.pixels.size() - kSlack);
  return image;
}

void check_effort(size_t frames, size_t pixels) {
  if (frames > kMaxVideoFrames || pixels > kMaxVideoPixels) {
    reject("it is too long: the limits are {} frames, and {} pixels in all of them",
           kMaxVideoFrames, kMaxVideoPixels);
  }
}

// The only place where frames are decoded, so the limits hold for all of them.
class Decoder {
 public:
  Decoder(std::string_view bytes, GoOn go_on) : demuxer(bytes, go_on) {
    demuxer.check(avcodec_parameters_to_context(context_.get(), demuxer.stream->codecpar));
    context_->max_pixels = kMaxPixels;
    context_->flags |= AV_CODEC_FLAG_BITEXACT;
    // Else it guesses how far frames are reordered if the stream does not say, and may drop one.
    if (demuxer.codec->id == AV_CODEC_ID_H264) {
      context_->strict_std_compliance = FF_COMPLIANCE_STRICT;
    }
    demuxer.check(avcodec_open2(context_.get(), demuxer.codec, nullptr));
  }

  // Decodes the next frame. Returns FFmpeg's status, which is AVERROR_EOF after the last.
  int advance() {
    while (true) {
      const int received = avcodec_receive_frame(context_.get(), frame_.get());
      if (received != AVERROR(EAGAIN)) return received;
      pixels_ += static_cast<size_t>(context_->width) * context_->height;
      check_effort(packets_++, pixels_);
      const int sent = avcodec_send_packet(context_.get(), demuxer.next());
      if (sent < 0) return sent;
    }
  }

  const AVFrame& frame() const { return *frame_; }
  AVRational rate() const { return context_->framerate; }

  Demuxer demuxer;

 private:
  Owned<AVCodecContext> context_ = own(avcodec_alloc_context3(demuxer.codec), avcodec_free_context);
  Owned<AVFrame> frame_ = own(av_frame_alloc(), av_frame_free);
  size_t packets_ = 0;
  size_t pixels_ = 0;  // Counted again, since the size can change on the way.
};

// The size and the rate, for which a frame is decoded: a header may have neither.
VideoInfo describe(std::string_view bytes, GoOn go_on) {
  Decoder decoder(bytes, go_on);
  if (decoder.advance() < 0) {
    reject("its first frame is missing or damaged, or has more than {} pixels", kMaxPixels);
  }
  const AVStream& stream = *decoder.demuxer.stream;
  AVRational rate = stream.avg_frame_rate;
  if (rate.num <= 0) rate = decoder.rate().num > 0 ? decoder.rate() : stream.r_frame_rate;
  const AVFrame& frame = decoder.frame();
  return {.size = {static_cast<size_t>(frame.width), static_cast<size_t>(frame.height)},
          .stated_rate = av_q2d(rate)};
}

class Ffmpeg final : public VideoDecoder {
 public:
  Ffmpeg() { av_log_set_level(AV_LOG_QUIET); }

  VideoInfo inspect(std::string_view bytes, GoOn go_on) const override {
    Demuxer demuxer(bytes, go_on);
    const AVCodecParameters& header = *demuxer.stream->codecpar;
    if (static_cast<size_t>(header.width) * header.height > kMaxPixels) {
      reject("its frames have more than {} pixels", kMaxPixels);
    }
    VideoInfo info = describe(bytes, go_on);
    if (demuxer.orientation() >= 5) std::swap(info.size.width, info.size.height);
    Timeline timeline(demuxer);
    size_t frames = 0;
    while (const AVPacket* packet = demuxer.next()) {
      if ((packet->flags & AV_PKT_FLAG_DISCARD) != 0) continue;
      timeline.add(*packet);
      ++frames;
      check_effort(frames, frames * info.size.area());
    }
    if (frames == 0) reject("it has no frames");
    info.seconds = timeline.seconds();
    info.frames = frames;
    return info;
  }

  std::optional<size_t> decode(std::string_view bytes, std::span<const size_t> wanted, GoOn go_on,
                               const Take& take) const override {
    Decoder decoder(bytes, go_on);
    size_t frames = 0;
    while (!wanted.empty()) {
      const int status = decoder.advance();
      if (status == AVERROR_EOF) return frames;
      decoder.demuxer.check(status);
      if (wanted.front() != frames++) continue;
      const auto repeats = static_cast<size_t>(std::ranges::count(wanted, wanted.front()));
      take(to_image(decoder.demuxer, decoder.frame()), decoder.demuxer.orientation(), repeats);
      wanted = wanted.subspan(repeats);
    }
    return std::nullopt;
  }
};

}  // namespace
}  // namespace isoline::media

ISOLINE_MODULE(isoline::media::VideoDecoder, isoline::media::Ffmpeg)
