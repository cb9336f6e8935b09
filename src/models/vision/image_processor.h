#pragma once

#include "base/files.h"
#include "media/processor.h"

namespace isoline::models::vision {

// The processor of a family that takes no video. It resizes an image, and may cut it into tiles.
class ImageProcessor final : public media::Processor {
 public:
  struct Plan {
    std::vector<media::Size> sizes;   // The image is resized to each in turn.
    std::optional<size_t> tile_side;  // If set, it becomes tiles, and then one of the whole.
  };

  struct Rules {
    const char* defaults;             // JSON, for what the checkpoint's file leaves out.
    std::vector<std::string> kwargs;  // The settings that mm_processor_kwargs may change.
    const char* how_to_shrink;
    size_t token_side;
    // Both refuse bad settings. A client may ask for low detail.
    std::function<size_t(const JsonFields& settings)> max_tokens;
    std::function<Plan(const JsonFields& settings, media::Size stored, bool is_low_detail)> plan;
  };

  ImageProcessor(const Files& files, Rules rules);

  std::shared_ptr<const Processor> with_kwargs(const JsonFields& kwargs) const override;
  std::shared_ptr<const Processor> with_io_kwargs(const JsonFields& kwargs) const override;
  media::MultiModalItem read(media::MultiModalItem::Kind kind, std::string_view bytes,
                             size_t max_pixels, const Admit& admit) const override;
  size_t token_side() const override { return rules_.token_side; }
  size_t max_tokens() const override { return rules_.max_tokens(settings_); }
  std::string how_to_shrink(size_t /*tokens*/) const override { return rules_.how_to_shrink; }
  std::vector<std::string> identity() const override;

 private:
  void check_settings() const;

  Rules rules_;
  JsonFields settings_;
  media::Normalization levels_;
  media::Filter filter_;
  media::Colour background_ = media::kWhite;
};

}  // namespace isoline::models::vision
