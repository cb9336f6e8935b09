// The parts of image files that isoline reads itself: BMP, ICO, PNM and EXIF's orientation.

#include "fuzz/driver/input.h"
#include "media/formats/formats.h"

namespace isoline::fuzz {

void run(const Input& input) {
  as_a_request([&] {
    for (const auto& [name, bytes] : input.sections) {
      if (name == "exif") {
        media::upright(media::Image({3, 2}), media::orientation_in(bytes, input["xmp"]));
      } else if (bytes.starts_with("BM") || bytes.starts_with('P') || bytes.starts_with('\0')) {
        const media::Image image = media::decode_image(bytes);
        check(image.size.area() > 0 && image.pixels.size() == 3 * image.size.area(),
              "an image has its size");
      }
    }
  });
}

}  // namespace isoline::fuzz
