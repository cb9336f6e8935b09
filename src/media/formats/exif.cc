#include <optional>

#include "media/formats/formats.h"

namespace isoline::media {
namespace {

std::optional<unsigned> exif_orientation(std::string_view exif) {
  constexpr std::string_view kPrefix{"Exif\0\0", 6};
  constexpr size_t kOrientationTag = 0x0112;
  constexpr size_t kEntryBytes = 12;
  if (exif.starts_with(kPrefix)) exif.remove_prefix(kPrefix.size());
  const bool big_endian = exif.starts_with("MM");
  // Zero beyond the end.
  const auto number = [&](size_t offset, size_t bytes) {
    size_t value = 0;
    for (size_t i = 0; i < bytes && offset + bytes <= exif.size(); ++i) {
      value = value << 8U | static_cast<uint8_t>(exif[offset + (big_endian ? i : bytes - 1 - i)]);
    }
    return value;
  };
  if (number(2, 2) != 42) return std::nullopt;
  const size_t directory = number(4, 4);
  for (size_t i = 0; i < number(directory, 2); ++i) {
    const size_t entry = directory + 2 + i * kEntryBytes;
    if (number(entry, 2) != kOrientationTag) continue;
    const bool is_long = number(entry + 2, 2) == 4;
    return static_cast<unsigned>(number(entry + 8, is_long ? 4 : 2));
  }
  return std::nullopt;
}

// It is an attribute or an element.
unsigned xmp_orientation(std::string_view xmp) {
  for (const std::string_view start : {"tiff:Orientation=\"", "tiff:Orientation>"}) {
    const size_t at = xmp.find(start);
    if (at == std::string_view::npos || at + start.size() == xmp.size()) continue;
    return static_cast<unsigned>(xmp[at + start.size()] - '0');
  }
  return 1;
}

}  // namespace

unsigned orientation_in(std::string_view exif, std::string_view xmp) {
  return exif_orientation(exif).value_or(xmp_orientation(xmp));
}

}  // namespace isoline::media
