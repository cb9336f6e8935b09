#pragma once

#include <filesystem>
#include <optional>

#include "base/json_fields.h"
#include "media/image.h"
#include "media/video.h"

namespace isoline::media {

// How a model cuts up what it sees.
struct Patching {
  size_t side;    // Of a patch, in pixels.
  size_t merge;   // A token is a square of this many patches a side.
  size_t frames;  // A patch is this many frames deep.

  size_t token_side() const { return side * merge; }
  size_t patch_values() const { return 3 * frames * side * side; }
};

// The settings of transformers' processors for Qwen3-VL, and their rules for sizes and frames.
class Processor {
 public:
  struct Settings {
    size_t min_pixels;  // For a video, over all its frames.
    size_t max_pixels;
    std::array<float, 3> mean{0.5F, 0.5F, 0.5F};
    std::array<float, 3> deviation{0.5F, 0.5F, 0.5F};
  };

  // Whatever the folder does not say is as in the published checkpoints.
  Processor(const std::filesystem::path& folder, Patching patching);

  // With mm_processor_kwargs, or with media_io_kwargs.
  Processor with_kwargs(const JsonFields& kwargs) const;
  Processor with_io_kwargs(const JsonFields& kwargs) const;

  Size image_size(Size stored) const;
  Size frame_size(Size stored, size_t frames) const;
  std::vector<size_t> sample_frames(const VideoInfo& stored) const;

  Patching patching;
  Settings image{65'536, 16'777'216};
  Settings video{4'096, 25'165'824};
  Colour background = kWhite;

 private:
  void read_file(const JsonFields& file, Settings& settings) const;
  void read_sampling(const JsonFields& fields);

  double frames_per_second_ = 2;
  std::optional<size_t> frames_;  // In place of that.
  size_t min_frames_ = 4;
  size_t max_frames_ = 768;
  bool caps_frames_ = false;
  size_t max_frame_tokens_ = 768;  // If so.
};

}  // namespace isoline::media
