#pragma once

#include <functional>
#include <memory>

#include "base/digest.h"
#include "media/processor.h"

namespace isoline::media {

// What a vision tower takes in at once: an image, or as many frames as a patch is deep. It has been
// resized to whole tokens.
struct Picture {
  Picture(std::vector<Image> resized, const Processor::Settings& settings,
          const Patching& patching);

  size_t tokens() const { return grid.area(); }
  // The values of the patch at this row and column of patches: by channel, frame, y and x.
  void read_patch(const Patching& patching, size_t row, size_t column, std::span<float> out) const;

  std::vector<Image> frames;  // The last stands for any that are missing.
  Size grid;                  // In tokens.
  std::array<float, 3> mean;
  std::array<float, 3> deviation;
  Digest digest;  // Of all the above.
};

// One image, or one video.
struct Visual {
  enum class Kind : uint8_t { kImage, kVideo };

  Kind kind;
  std::vector<std::shared_ptr<const Picture>> pictures;
  std::vector<double> seconds;  // For a video, when each picture is.
};

// Is told how many pictures there will be and their size in tokens, before they take any memory. It
// refuses by throwing.
using Admit = std::function<void(size_t pictures, Size grid)>;

Visual read_visual(Visual::Kind kind, std::string_view bytes, const Processor& processor,
                   const Admit& admit);

}  // namespace isoline::media
