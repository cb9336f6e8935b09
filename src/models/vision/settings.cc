#include "models/vision/settings.h"

#include <algorithm>
#include <cmath>

namespace isoline::models::vision {
namespace {

void read_levels(const JsonFields& file, const char* key, std::array<float, 3>& levels) {
  const auto given = file.list<double>(key);
  if (given.size() != 3 && given.size() > 1) file.reject(key, "must be three numbers");
  for (size_t c = 0; c < 3 && !given.empty(); ++c) {
    levels[c] = static_cast<float>(given[c % given.size()]);
  }
}

}  // namespace

JsonFields read_processor_file(const Files& files, const char* key, const char* file) {
  const JsonFields both = files.read_json_if_present("processor_config.json");
  return both.has(key) ? both.require<JsonFields>(key) : files.read_json_if_present(file);
}

void read_normalization(const JsonFields& file, media::Normalization& levels) {
  for (const char* key : {"do_resize", "do_rescale"}) {
    if (!file.get(key, true)) file.reject(key, "is supported only as true");
  }
  if (std::abs(file.get("rescale_factor", 1.0 / 255) * 255 - 1) > 1e-6) {
    file.reject("rescale_factor", "must be 1/255");
  }
  read_levels(file, "image_mean", levels.mean);
  read_levels(file, "image_std", levels.deviation);
  if (!std::ranges::all_of(levels.deviation, [](float each) { return std::isnormal(each); })) {
    file.reject("image_std", "must not be zero");
  }
}

media::Colour read_background(const JsonFields& kwargs, media::Colour fallback) {
  const auto own = kwargs.get<JsonFields>("image");
  if (!own) return fallback;
  const char* key = "rgba_background_color";
  own->allow_only({key});
  const auto levels = own->list<size_t>(key);
  if (own->has(key) && (levels.size() != 3 || std::ranges::max(levels) > 255)) {
    own->reject(key, "must be three numbers from 0 to 255");
  }
  for (size_t c = 0; c < levels.size(); ++c) fallback[c] = static_cast<uint8_t>(levels[c]);
  return fallback;
}

}  // namespace isoline::models::vision
