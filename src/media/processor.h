#pragma once

#include <functional>
#include <memory>

#include "base/json_fields.h"
#include "media/encoder_input.h"

namespace isoline::media {

// A family's preprocessing: it decodes an image or a video, and cuts it into encoder inputs.
class Processor {
 public:
  // Is told an item's size before it takes any memory, and refuses by throwing. Each of its encoder
  // inputs has a grid of tokens, and so many frames.
  using Admit = std::function<void(size_t encoder_inputs, Size grid, size_t frames)>;

  virtual ~Processor() = default;

  // A copy with mm_processor_kwargs applied, or with media_io_kwargs.
  virtual std::shared_ptr<const Processor> with_kwargs(const JsonFields& kwargs) const = 0;
  virtual std::shared_ptr<const Processor> with_io_kwargs(const JsonFields& kwargs) const = 0;

  // `max_pixels` lowers the limit for an image.
  virtual MultiModalItem read(MultiModalItem::Kind kind, std::string_view bytes, size_t max_pixels,
                              const Admit& admit) const = 0;

  virtual size_t token_side() const = 0;  // In pixels.
  virtual size_t max_tokens() const = 0;  // Of one encoder input.
  // What to tell a user whose image must become at most so many tokens.
  virtual std::string how_to_shrink(size_t tokens) const = 0;
  // Its settings, for the fingerprint.
  virtual std::vector<std::string> identity() const = 0;
};

}  // namespace isoline::media
