#include "media/video.h"

#include <cmath>

#include "base/cancellation.h"
#include "base/module.h"
#include "media/ffmpeg/video_decoder.h"

namespace isoline::media {
namespace {

const VideoDecoder& ffmpeg() {
  static const auto& loaded = load_module<VideoDecoder, InputError>(
      "libisoline-ffmpeg.so", RTLD_LOCAL, "video needs FFmpeg's libraries");
  return loaded;
}

}  // namespace

void VideoInfo::set_frames(size_t count) {
  constexpr double kSlackFrames = 1.5;
  frames = count;
  if (frames_per_second > 0 && frames_per_second == stated_rate) return;
  const auto total = static_cast<double>(count);
  const bool fits = seconds <= 0 || std::abs(stated_rate * seconds - total) <= kSlackFrames;
  frames_per_second = fits ? stated_rate : total / seconds;
}

VideoInfo inspect_video(std::string_view bytes) {
  VideoInfo info = ffmpeg().inspect(bytes, throw_if_cancelled);
  info.set_frames(info.frames);
  if (!std::isnormal(info.frames_per_second) || info.frames_per_second < 0) {
    reject("it has no frame rate");
  }
  return info;
}

std::optional<size_t> decode_video(std::string_view bytes, std::span<const size_t> wanted,
                                   const std::function<void(Image, size_t)>& take) {
  return ffmpeg().decode(bytes, wanted, throw_if_cancelled,
                         [&](Image frame, unsigned orientation, size_t repeats) {
                           take(upright(std::move(frame), orientation), repeats);
                         });
}

}  // namespace isoline::media
