#include "models/vision/image_processor.h"

#include <fmt/ranges.h>

#include "base/json.h"
#include "models/blocks/config.h"
#include "models/vision/settings.h"

namespace isoline::models::vision {

ImageProcessor::ImageProcessor(const Files& files, Rules rules)
    : rules_(std::move(rules)),
      settings_(read_processor_file(files, "image_processor", "preprocessor_config.json")
                    .with_defaults(rules_.defaults)),
      filter_(static_cast<media::Filter>(at_most(settings_, "resample", std::nullopt, 3))) {
  read_normalization(settings_, levels_);
  if (!settings_.get("do_normalize", true)) levels_ = {{0, 0, 0}, {1, 1, 1}};
  check_settings();
}

void ImageProcessor::check_settings() const {
  rules_.max_tokens(settings_);
  rules_.plan(settings_, {1, 1}, false);
}

std::shared_ptr<const media::Processor> ImageProcessor::with_kwargs(
    const JsonFields& kwargs) const {
  auto result = std::make_shared<ImageProcessor>(*this);
  for (const JsonFields& fields : {kwargs, kwargs.get("images_kwargs", kwargs)}) {
    for (const std::string& key : fields.keys()) {
      if (!fields.has(key) || key == "images_kwargs" || key == "use_fast") continue;
      if (std::ranges::count(rules_.kwargs, key) == 0) fields.reject(key, "is not supported");
      result->settings_ =
          JsonFields(result->settings_.with(key, *fields.find(key)).json(), "mm_processor_kwargs");
    }
  }
  result->check_settings();
  return result;
}

std::shared_ptr<const media::Processor> ImageProcessor::with_io_kwargs(
    const JsonFields& kwargs) const {
  kwargs.allow_only({"image", "video"});
  auto result = std::make_shared<ImageProcessor>(*this);
  result->background_ = read_background(kwargs, background_);
  return result;
}

media::MultiModalItem ImageProcessor::read(media::MultiModalItem::Kind kind, std::string_view bytes,
                                           size_t max_pixels, const Admit& admit) const {
  media::Image image = media::decode_image(bytes, background_);
  const Plan plan = rules_.plan(settings_, image.size, max_pixels != SIZE_MAX);
  const media::Size whole = plan.sizes.back();
  const media::Size each = plan.tile_side ? media::Size{*plan.tile_side, *plan.tile_side} : whole;
  const size_t tiles = plan.tile_side ? whole.area() / each.area() : 0;
  admit(tiles + 1, {each.width / token_side(), each.height / token_side()}, 1);

  for (const media::Size size : plan.sizes) image = resize(std::move(image), size, filter_);
  media::MultiModalItem item{kind};
  const auto add = [&](media::Image part) {
    item.encoder_inputs.push_back(
        std::make_shared<media::EncoderInput>(std::vector{std::move(part)}, token_side(), levels_));
  };
  if (tiles > 0) item.tile_columns = whole.width / each.width;
  for (size_t i = 0; i < tiles; ++i)
    add(crop(image, i % item.tile_columns * each.width, i / item.tile_columns * each.height, each));
  add(resize(std::move(image), each, filter_));
  return item;
}

std::vector<std::string> ImageProcessor::identity() const {
  std::vector<std::string> lines{fmt::format("{} {} {}", static_cast<int>(filter_),
                                             fmt::join(levels_.mean, " "),
                                             fmt::join(levels_.deviation, " "))};
  for (const std::string& key : rules_.kwargs) {
    if (settings_.has(key)) lines.push_back(key + " " + to_text(*settings_.find(key)));
  }
  return lines;
}

}  // namespace isoline::models::vision
