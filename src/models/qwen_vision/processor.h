#pragma once

#include "base/files.h"
#include "media/processor.h"
#include "media/video.h"

namespace isoline::models::qwen_vision {

using media::MultiModalItem;
using media::Size;

struct Patching {
  size_t side;    // Of a patch, in pixels.
  size_t merge;   // A token is a square of this many patches a side.
  size_t frames;  // A patch is this many frames deep.
};

// The settings of transformers' processors for Qwen3-VL, and their rules for sizes and frames.
class Processor final : public media::Processor {
 public:
  struct Settings {
    size_t min_pixels;  // For a video, over all its frames.
    size_t max_pixels;
    media::Normalization levels;
  };

  // Whatever the files do not say is as in the published checkpoints.
  Processor(const Files& files, Patching patching);

  std::shared_ptr<const media::Processor> with_kwargs(const JsonFields& kwargs) const override;
  std::shared_ptr<const media::Processor> with_io_kwargs(const JsonFields& kwargs) const override;
  MultiModalItem read(MultiModalItem::Kind kind, std::string_view bytes, size_t max_pixels,
                      const Admit& admit) const override;
  size_t token_side() const override { return patching.side * patching.merge; }
  size_t max_tokens() const override { return 16'384; }  // The published processors' largest.
  std::string how_to_shrink(size_t tokens) const override;
  std::vector<std::string> identity() const override;

  Size frame_size(Size stored, size_t frames) const;
  std::vector<size_t> sample_frames(const media::VideoInfo& stored) const;

  Patching patching;
  Settings image{65'536, 16'777'216};
  Settings video{4'096, 25'165'824};
  media::Colour background = media::kWhite;

 private:
  void read_file(const JsonFields& file, Settings& settings) const;
  void read_sampling(const JsonFields& fields);
  MultiModalItem read_image(std::string_view bytes, size_t max_pixels, const Admit& admit) const;
  std::optional<MultiModalItem> try_video(std::string_view bytes, media::VideoInfo& info,
                                          const Admit& admit) const;

  double frames_per_second_ = 2;
  std::optional<size_t> frames_;  // In place of the rate.
  size_t min_frames_ = 4;
  size_t max_frames_ = 768;
  bool caps_frames_ = false;
  size_t max_frame_tokens_ = 768;  // If frames are capped.
};

}  // namespace isoline::models::qwen_vision
