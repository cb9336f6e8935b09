#pragma once

#include <memory>

#include "base/digest.h"
#include "media/image.h"

namespace isoline::media {

// A channel's value is (level / 255 - mean) / deviation.
struct Normalization {
  std::array<float, 3> mean{0.5F, 0.5F, 0.5F};
  std::array<float, 3> deviation{0.5F, 0.5F, 0.5F};
};

// What a vision encoder takes in at once: an image, or a few frames, resized to whole tokens.
struct EncoderInput {
  EncoderInput(std::vector<Image> resized, size_t token_side, const Normalization& levels)
      : frames(std::move(resized)),
        grid{frames.front().size.width / token_side, frames.front().size.height / token_side},
        normalization(levels) {
    Hasher hasher;
    hasher.add(std::as_bytes(std::span(&grid, 1))).add(std::as_bytes(std::span(&levels, 1)));
    for (const Image& frame : frames) hasher.add(std::as_bytes(std::span(frame.pixels)));
    digest = hasher.finish();
  }

  size_t tokens() const { return grid.area(); }

  // The last frame stands for any that are missing.
  float value(size_t frame, size_t x, size_t y, size_t channel) const {
    const auto level =
        static_cast<float>(frames[std::min(frame, frames.size() - 1)].at(x, y)[channel]);
    return (level / 255 - normalization.mean[channel]) / normalization.deviation[channel];
  }

  std::vector<Image> frames;
  Size grid;  // In tokens.
  Normalization normalization;
  Digest digest;  // Of all the above.
};

// One image, or one video.
struct MultiModalItem {
  enum class Kind : uint8_t { kImage, kVideo };

  Kind kind;
  std::vector<std::shared_ptr<const EncoderInput>> encoder_inputs;
  std::vector<double> seconds;  // For a video, when each encoder input is.
  size_t tile_columns = 0;      // If an image is cut into tiles, which the whole of it follows.
};

}  // namespace isoline::media
