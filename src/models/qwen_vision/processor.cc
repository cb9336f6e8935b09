#include "models/qwen_vision/processor.h"

#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/json.h"
#include "models/vision/settings.h"

namespace isoline::models::qwen_vision {
namespace {

constexpr double kMaxAspect = 200;
constexpr size_t kMaxSampledFrames = 4096;
constexpr size_t kMaxPixelSetting = size_t{1} << 40U;

size_t between(const JsonFields& fields, const char* key, size_t fallback, size_t most) {
  const size_t value = fields.get(key, fallback);
  if (value < 1 || value > most) fields.reject(key, fmt::format("must be between 1 and {}", most));
  return value;
}

void read_pixels(const JsonFields& fields, Processor::Settings& settings) {
  const auto read = [&](const JsonFields& from, const char* least, const char* most) {
    settings.min_pixels = between(from, least, settings.min_pixels, kMaxPixelSetting);
    settings.max_pixels = between(from, most, settings.max_pixels, kMaxPixelSetting);
  };
  if (const auto size = fields.get<JsonFields>("size")) {
    size->allow_only({"shortest_edge", "longest_edge", "min_pixels", "max_pixels"});
    read(*size, "shortest_edge", "longest_edge");
    read(*size, "min_pixels", "max_pixels");
  }
  read(fields, "min_pixels", "max_pixels");
}

// Sides in whole `unit`s, as near as the limits on `frames` times their product allow.
Size fit(Size stored, size_t unit, size_t frames, size_t least, size_t most) {
  const auto number = [](size_t value) { return static_cast<double>(value); };
  const auto [shorter, longer] = std::minmax(stored.width, stored.height);
  if (number(longer) / number(shorter) > kMaxAspect) {
    reject("it is {} by {} pixels, and one side may be at most {} times the other", stored.width,
           stored.height, kMaxAspect);
  }
  const auto sides = [&](const auto& in_units) {
    const auto side = [&](size_t pixels) {
      return static_cast<size_t>(in_units(number(pixels))) * unit;
    };
    return Size{side(stored.width), side(stored.height)};
  };
  const Size nearest = sides([&](double side) { return std::nearbyint(side / number(unit)); });
  const double pixels = number(frames * stored.area());
  if (frames * nearest.area() > most) {
    const double ratio = std::sqrt(pixels / number(most));
    return sides(
        [&](double side) { return std::max(1.0, std::floor(side / ratio / number(unit))); });
  }
  if (frames * nearest.area() >= least) return nearest;
  const double ratio = std::sqrt(number(least) / pixels);
  return sides([&](double side) { return std::ceil(side * ratio / number(unit)); });
}

}  // namespace

Processor::Processor(const Files& files, Patching model_patching) : patching(model_patching) {
  read_file(vision::read_processor_file(files, "image_processor", "preprocessor_config.json"),
            image);
  const JsonFields for_video =
      vision::read_processor_file(files, "video_processor", "video_preprocessor_config.json");
  read_file(for_video, video);
  read_sampling(for_video);
}

void Processor::read_file(const JsonFields& file, Settings& settings) const {
  for (const auto& [key, own] : {std::pair("patch_size", patching.side),
                                 {"merge_size", patching.merge},
                                 {"temporal_patch_size", patching.frames}}) {
    if (file.get(key, own) != own)
      file.reject(key, fmt::format("must be {}, as in config.json", own));
  }
  if (!file.get("do_normalize", true)) file.reject("do_normalize", "is supported only as true");
  if (file.get<size_t>("resample", 3) != 3) file.reject("resample", "must be 3, for bicubic");
  read_pixels(file, settings);
  vision::read_normalization(file, settings.levels);
}

void Processor::read_sampling(const JsonFields& fields) {
  if (fields.has("fps")) frames_.reset();
  frames_per_second_ = fields.get("fps", frames_per_second_);
  if (frames_per_second_ <= 0) fields.reject("fps", "must be above zero");
  // vLLM takes -1 for no set number.
  if (fields.get<int64_t>("num_frames", -1) != -1) {
    frames_ = between(fields, "num_frames", 1, kMaxSampledFrames);
  }
  min_frames_ = between(fields, "min_frames", min_frames_, kMaxSampledFrames);
  max_frames_ = between(fields, "max_frames", max_frames_, kMaxSampledFrames);
  caps_frames_ = fields.get("cap_pixels_per_frame", caps_frames_);
  max_frame_tokens_ = between(fields, "max_video_tokens", max_frame_tokens_, media::kMaxPixels);
  if (!fields.get("do_sample_frames", true)) fields.reject("do_sample_frames", "must be true");
}

std::shared_ptr<const media::Processor> Processor::with_kwargs(const JsonFields& kwargs) const {
  Processor result = *this;
  const auto apply = [&](const JsonFields& fields, bool to_images, bool to_videos) {
    fields.allow_only({"size", "min_pixels", "max_pixels", "fps", "num_frames", "min_frames",
                       "max_frames", "do_sample_frames", "cap_pixels_per_frame", "max_video_tokens",
                       "images_kwargs", "videos_kwargs", "use_fast"});
    if (to_images) read_pixels(fields, result.image);
    if (to_videos) read_pixels(fields, result.video);
    if (to_videos) result.read_sampling(fields);
  };
  apply(kwargs, true, true);
  if (const auto own = kwargs.get<JsonFields>("images_kwargs")) apply(*own, true, false);
  if (const auto own = kwargs.get<JsonFields>("videos_kwargs")) apply(*own, false, true);
  return std::make_shared<Processor>(result);
}

std::shared_ptr<const media::Processor> Processor::with_io_kwargs(const JsonFields& kwargs) const {
  Processor result = *this;
  kwargs.allow_only({"image", "video"});
  if (const auto own = kwargs.get<JsonFields>("video")) {
    own->allow_only({"num_frames", "fps"});
    // Here the number is a bound on what the rate gives, and -1 leaves either alone.
    if (own->get("fps", -1.0) != -1) result.read_sampling(own->with("num_frames", -1));
    if (own->get<int64_t>("num_frames", -1) != -1) {
      result.max_frames_ = between(*own, "num_frames", 1, kMaxSampledFrames);
    }
  }
  result.background = vision::read_background(kwargs, background);
  return std::make_shared<Processor>(result);
}

std::string Processor::how_to_shrink(size_t tokens) const {
  return fmt::format("set max_pixels in mm_processor_kwargs to {} or less",
                     tokens * token_side() * token_side());
}

Size Processor::frame_size(Size stored, size_t frames) const {
  const size_t unit = token_side();
  if (const size_t shorter = std::min(stored.width, stored.height); shorter < unit) {
    const double ratio = static_cast<double>(unit) / static_cast<double>(shorter);
    for (size_t* side : {&stored.width, &stored.height}) {
      *side = static_cast<size_t>(static_cast<double>(*side) * ratio);
    }
  }
  size_t most = video.max_pixels;
  if (caps_frames_) {
    most = frames * std::max(std::min(max_frame_tokens_ * unit * unit, most / frames),
                             static_cast<size_t>(static_cast<double>(video.min_pixels) * 1.05));
  }
  return fit(stored, unit, round_up(frames, patching.frames), video.min_pixels, most);
}

// Evenly spaced from the first frame to the last.
std::vector<size_t> Processor::sample_frames(const media::VideoInfo& stored) const {
  const auto total = static_cast<double>(stored.frames);
  const double by_rate = std::min(total / stored.frames_per_second * frames_per_second_, total);
  const size_t count = frames_.value_or(
      std::min({std::max(static_cast<size_t>(by_rate), min_frames_), max_frames_, stored.frames}));
  const double step = count > 1 ? (total - 1) / static_cast<double>(count - 1) : 0;
  std::vector<size_t> frames(count);
  for (size_t i = 0; i < count; ++i) {
    frames[i] = static_cast<size_t>(std::nearbyint(static_cast<double>(i) * step));
  }
  return frames;
}

MultiModalItem Processor::read(MultiModalItem::Kind kind, std::string_view bytes, size_t max_pixels,
                               const Admit& admit) const {
  if (kind == MultiModalItem::Kind::kImage) return read_image(bytes, max_pixels, admit);
  media::VideoInfo info = media::inspect_video(bytes);
  std::optional<MultiModalItem> item = try_video(bytes, info, admit);
  if (!item && info.frames > 0) item = try_video(bytes, info, admit);
  if (!item) reject("it is a damaged video: its frames cannot be decoded");
  return *std::move(item);
}

MultiModalItem Processor::read_image(std::string_view bytes, size_t max_pixels,
                                     const Admit& admit) const {
  media::Image stored = media::decode_image(bytes, background);
  const size_t unit = token_side();
  const Size size = fit(stored.size, unit, 1, std::min(image.min_pixels, max_pixels),
                        std::min(image.max_pixels, max_pixels));
  admit(1, {size.width / unit, size.height / unit}, 1);
  std::vector<media::Image> frames;
  frames.push_back(resize(std::move(stored), size));
  return {MultiModalItem::Kind::kImage,
          {std::make_shared<media::EncoderInput>(std::move(frames), unit, image.levels)}};
}

// None if the video turns out to be shorter than `info` says, which is then corrected.
std::optional<MultiModalItem> Processor::try_video(std::string_view bytes, media::VideoInfo& info,
                                                   const Admit& admit) const {
  const size_t depth = patching.frames;
  const size_t unit = token_side();
  const std::vector<size_t> wanted = sample_frames(info);
  const Size size = frame_size(info.size, wanted.size());
  admit(ceil_div(wanted.size(), depth), {size.width / unit, size.height / unit}, depth);

  MultiModalItem item{MultiModalItem::Kind::kVideo};
  std::vector<media::Image> frames;
  size_t taken = 0;
  const auto time_of = [&](size_t i) {
    return static_cast<double>(wanted[i]) / info.frames_per_second;
  };
  const auto found = media::decode_video(bytes, wanted, [&](media::Image frame, size_t repeats) {
    for (frame = resize(std::move(frame), size); repeats > 0; --repeats) {
      frames.push_back(frame);
      ++taken;
      if (taken % depth != 0 && taken < wanted.size()) continue;
      item.seconds.push_back((time_of(taken - frames.size()) + time_of(taken - 1)) / 2);
      item.encoder_inputs.push_back(
          std::make_shared<media::EncoderInput>(std::exchange(frames, {}), unit, video.levels));
    }
  });
  if (!found) return item;
  info.set_frames(*found);
  return std::nullopt;
}

std::vector<std::string> Processor::identity() const {
  std::vector<std::string> lines;
  for (const auto& [least, most, levels] : {image, video}) {
    lines.push_back(fmt::format("{} {} {} {}", least, most, fmt::join(levels.mean, " "),
                                fmt::join(levels.deviation, " ")));
  }
  return lines;
}

}  // namespace isoline::models::qwen_vision
