#pragma once

#include "media/video.h"

namespace isoline::media {

// What libisoline-ffmpeg.so provides. See media/video.h for the meaning of each call.
class VideoDecoder {
 public:
  using GoOn = void (*)();  // Is called for each packet, and may throw.
  // Gets a frame as it is stored, with its orientation as EXIF would give it.
  using Take = std::function<void(Image frame, unsigned orientation, size_t repeats)>;

  virtual ~VideoDecoder() = default;

  // Leaves frames_per_second unset.
  virtual VideoInfo inspect(std::string_view bytes, GoOn go_on) const = 0;
  virtual std::optional<size_t> decode(std::string_view bytes, std::span<const size_t> wanted,
                                       GoOn go_on, const Take& take) const = 0;
};

}  // namespace isoline::media
