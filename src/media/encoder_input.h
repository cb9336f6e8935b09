#pragma once

#include <functional>
#include <memory>

#include "base/digest.h"
#include "media/processor.h"

namespace isoline::media {

// What a vision tower takes in at once: an image, or as many frames as a patch is deep. It has been
// resized to whole tokens.
struct EncoderInput {
  EncoderInput(std::vector<Image> resized, const Processor::Settings& settings,
               const Patching& patching);

  size_t tokens() const { return grid.area(); }
  // The values of the patch at this row and column of patches: by channel, frame, y and x.
  void read_patch(const Patching& patching, size_t row, size_t column, std::span<float> out) const;

  std::vector<Image> frames;  // The last stands for any that are missing.
  Size grid;                  // In tokens.
  std::array<float, 3> mean;
  std::array<float, 3> deviation;
  Digest digest;  // Of the pixels, the grid and the normalization.
};

// One image, or one video.
struct MultiModalItem {
  enum class Kind : uint8_t { kImage, kVideo };

  Kind kind;
  std::vector<std::shared_ptr<const EncoderInput>> encoder_inputs;
  std::vector<double> seconds;  // For a video, when each encoder input is.
};

// Is told how many encoder inputs there will be and their size in tokens, before they take any
// memory. It refuses by throwing.
using Admit = std::function<void(size_t encoder_inputs, Size grid)>;

MultiModalItem read_item(MultiModalItem::Kind kind, std::string_view bytes,
                         const Processor& processor, const Admit& admit);

}  // namespace isoline::media
