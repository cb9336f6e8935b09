#include "engine/loading/placeholders.h"

#include <algorithm>
#include <random>

#include "base/strings.h"

namespace isoline::engine {
namespace {

using media::Visual;

std::string token_name(const text::Tokenizer& tokenizer, TokenId token) {
  std::string name(tokenizer.name_of(token));
  if (name.empty() || tokenizer.encode(name + name, false) != std::vector{token, token}) {
    reject("its tokenizer has no added token {}, which config.json names for pictures", token);
  }
  return name;
}

size_t count_of(std::string_view text, std::string_view part) {
  size_t count = 0;
  for (size_t at = text.find(part); at != text.npos; at = text.find(part, at + part.size()))
    ++count;
  return count;
}

std::string unguessable() {
  std::random_device random;
  return fmt::format("<|{:08x}{:08x}{:08x}|>", random(), random(), random());
}

}  // namespace

std::vector<PlacedPicture> VisualText::expand(std::vector<TokenId>& prompt) const {
  if (slots.empty()) return {};
  std::vector<TokenId> expanded;
  std::vector<PlacedPicture> pictures;
  size_t seen = 0;
  for (const TokenId token : prompt) {
    size_t count = 1;
    if (token == tokens[0] || token == tokens[1]) {
      const size_t index = seen++;
      if (pictures.size() < slots.size() && slots[pictures.size()].index == index) {
        pictures.push_back({expanded.size(), slots[pictures.size()].picture});
        count = pictures.back().picture->tokens();
      }
    }
    expanded.insert(expanded.end(), count, token);
  }
  if (seen != placeholders)
    reject("a picture's place in the prompt was lost in tokenizing or truncating it");
  prompt = std::move(expanded);
  return pictures;
}

Placeholders::Placeholders(const text::Tokenizer& tokenizer, const models::Tower& tower) {
  for (size_t i = 0; const TokenId token : {tower.image_token, tower.video_token}) {
    kinds_[i].token = token;
    kinds_[i].name = token_name(tokenizer, token);
    kinds_[i++].mark = unguessable();
  }
  start_ = token_name(tokenizer, tower.start_token);
  end_ = token_name(tokenizer, tower.end_token);
}

std::vector<Visual::Kind> Placeholders::kinds_in(std::string_view text) const {
  std::vector<Visual::Kind> kinds;
  for (; !text.empty(); text.remove_prefix(1)) {
    if (text.starts_with(kinds_[0].name)) kinds.push_back(Visual::Kind::kImage);
    if (text.starts_with(kinds_[1].name)) kinds.push_back(Visual::Kind::kVideo);
  }
  return kinds;
}

std::string Placeholders::mark(std::string_view source) const {
  const auto& [image, video] = kinds_;
  return replace_all(replace_all(source, image.name, image.mark), video.name, video.mark);
}

VisualText Placeholders::resolve(std::string_view rendered,
                                 std::span<const media::Visual> visuals) const {
  const auto& [image, video] = kinds_;
  const auto images =
      static_cast<size_t>(std::ranges::count(visuals, Visual::Kind::kImage, &Visual::kind));
  const std::pair marks(count_of(rendered, image.mark), count_of(rendered, video.mark));
  if (marks != std::pair(images, visuals.size() - images)) {
    reject("the chat template makes room for {} images and {} videos, and there are {} and {}",
           marks.first, marks.second, images, visuals.size() - images);
  }
  // Each of a video's pictures has a start and an end of its own, in place of the template's.
  const std::string unwrapped = replace_all(rendered, start_ + video.mark + end_, video.mark);
  std::string_view rest = unwrapped;

  VisualText result{.tokens = {image.token, video.token}};
  const auto append = [&](std::string_view text) {
    result.text += text;
    result.placeholders += count_of(text, image.name) + count_of(text, video.name);
  };
  for (const Visual& visual : visuals) {
    const Kind& kind = kinds_[static_cast<size_t>(visual.kind)];
    const size_t at = rest.find(kind.mark);
    if (at == rest.npos) reject("the chat template changes the order of images and videos");
    append(rest.substr(0, at));
    rest.remove_prefix(at + kind.mark.size());
    for (size_t i = 0; i < visual.pictures.size(); ++i) {
      result.slots.push_back({result.placeholders, visual.pictures[i]});
      append(
          visual.kind == Visual::Kind::kImage
              ? kind.name
              : fmt::format("<{:.1f} seconds>{}{}{}", visual.seconds[i], start_, kind.name, end_));
    }
  }
  append(rest);
  return result;
}

}  // namespace isoline::engine
