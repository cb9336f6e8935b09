#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <span>

#include "media/image.h"

namespace isoline::media {

// Every frame has to be decoded to find the few that are wanted. This is 16 minutes of 1080p at 30
// frames a second.
inline constexpr size_t kMaxVideoPixels = 60'000'000'000;
inline constexpr size_t kMaxVideoFrames = 200'000;
inline constexpr std::chrono::seconds kMaxVideoTime{300};  // For one pass over a file.

struct VideoInfo {
  Size size;  // Upright.
  double stated_rate = 0;
  double seconds = 0;  // By its timestamps, if it has any.
  size_t frames = 0;
  double frames_per_second = 0;

  // Also settles the rate: the stated one, unless that would give the frames another length.
  void set_frames(size_t count);
};

// Decodes nothing but what it takes to tell. Refuses a video beyond the limits, and any video if
// FFmpeg's libraries were not there to build with or are not there now.
VideoInfo inspect_video(std::string_view bytes);

// Calls take(frame, repeats) for the `wanted` frames, whose numbers ascend and may repeat. Returns
// how many frames there really are if that is too few, since a file can list more than it shows.
std::optional<size_t> decode_video(std::string_view bytes, std::span<const size_t> wanted,
                                   const std::function<void(Image, size_t)>& take);

}  // namespace isoline::media
