#include "media/encoder_input.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"

namespace isoline::media {
namespace {

Size grid_of(Size size, const Patching& patching) {
  return {size.width / patching.token_side(), size.height / patching.token_side()};
}

MultiModalItem read_image(std::string_view bytes, const Processor& processor, const Admit& admit) {
  Image image = decode_image(bytes, processor.background);
  const Size size = processor.image_size(image.size);
  admit(1, grid_of(size, processor.patching));
  std::vector<Image> frames;
  frames.push_back(resize(std::move(image), size));
  return {MultiModalItem::Kind::kImage,
          {std::make_shared<EncoderInput>(std::move(frames), processor.image, processor.patching)}};
}

// None if the video turns out to be shorter than `info` says, which is then corrected.
std::optional<MultiModalItem> try_video(std::string_view bytes, VideoInfo& info,
                                        const Processor& processor, const Admit& admit) {
  const size_t depth = processor.patching.frames;
  const std::vector<size_t> wanted = processor.sample_frames(info);
  const Size size = processor.frame_size(info.size, wanted.size());
  admit(ceil_div(wanted.size(), depth), grid_of(size, processor.patching));

  MultiModalItem video{MultiModalItem::Kind::kVideo};
  std::vector<Image> frames;
  size_t taken = 0;
  const auto time_of = [&](size_t i) {
    return static_cast<double>(wanted[i]) / info.frames_per_second;
  };
  const std::optional<size_t> found = decode_video(bytes, wanted, [&](Image frame, size_t repeats) {
    for (frame = resize(std::move(frame), size); repeats > 0; --repeats) {
      frames.push_back(frame);
      ++taken;
      if (taken % depth != 0 && taken < wanted.size()) continue;
      video.seconds.push_back((time_of(taken - frames.size()) + time_of(taken - 1)) / 2);
      video.encoder_inputs.push_back(std::make_shared<EncoderInput>(
          std::exchange(frames, {}), processor.video, processor.patching));
    }
  });
  if (!found) return video;
  info.set_frames(*found);
  return std::nullopt;
}

}  // namespace

EncoderInput::EncoderInput(std::vector<Image> resized, const Processor::Settings& settings,
                           const Patching& patching)
    : frames(std::move(resized)),
      grid(grid_of(frames.front().size, patching)),
      mean(settings.mean),
      deviation(settings.deviation) {
  Hasher hasher;
  hasher.add(std::as_bytes(std::span(&grid, 1)));
  hasher.add(std::as_bytes(std::span(mean))).add(std::as_bytes(std::span(deviation)));
  for (const Image& frame : frames) hasher.add(std::as_bytes(std::span(frame.pixels)));
  digest = hasher.finish();
}

void EncoderInput::read_patch(const Patching& patching, size_t row, size_t column,
                              std::span<float> out) const {
  const size_t side = patching.side;
  auto next = out.begin();
  for (size_t c = 0; c < 3; ++c) {
    for (size_t depth = 0; depth < patching.frames; ++depth) {
      const Image& frame = frames[std::min(depth, frames.size() - 1)];
      for (size_t y = row * side; y < (row + 1) * side; ++y) {
        for (size_t x = column * side; x < (column + 1) * side; ++x) {
          *next++ = (static_cast<float>(frame.at(x, y)[c]) / 255 - mean[c]) / deviation[c];
        }
      }
    }
  }
}

MultiModalItem read_item(MultiModalItem::Kind kind, std::string_view bytes,
                         const Processor& processor, const Admit& admit) {
  if (kind == MultiModalItem::Kind::kImage) return read_image(bytes, processor, admit);
  VideoInfo info = inspect_video(bytes);
  std::optional<MultiModalItem> video = try_video(bytes, info, processor, admit);
  if (!video && info.frames > 0) video = try_video(bytes, info, processor, admit);
  if (!video) reject("it is a damaged video: its frames cannot be decoded");
  return *std::move(video);
}

}  // namespace isoline::media
