#pragma once

#include <memory>

#include "loading/executor/served_model.h"

namespace isoline::engine {

inline constexpr size_t kMaxHeldPixelBytes = size_t{2} << 30U;  // Of all requests, once resized.

// Decodes the images and videos of one prompt, within the limits on their number and size. Throws
// an InputError that says what is wrong with "it", or Overloaded.
class ItemReader {
 public:
  explicit ItemReader(const loading::ServedModel& model);

  // A request's mm_processor_kwargs and media_io_kwargs.
  void adjust(const std::optional<JsonFields>& kwargs, const std::optional<JsonFields>& io_kwargs);
  // `fetch` is called only if there is room for one more. `max_pixels` lowers an image's limit.
  void read(media::MultiModalItem::Kind kind, const std::function<std::string()>& fetch,
            size_t max_pixels = SIZE_MAX);

  const std::vector<media::MultiModalItem>& items() const { return items_; }

 private:
  const loading::ServedModel* model_;
  std::shared_ptr<const media::Processor> processor_;
  std::vector<media::MultiModalItem> items_;
  size_t tokens_ = 0;
};

}  // namespace isoline::engine
