#include "loading/input/placeholders.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"

namespace isoline::loading {
namespace {

using media::MultiModalItem;

std::string token_name(const text::Tokenizer& tokenizer, TokenId token) {
  std::string name(tokenizer.name_of(token));
  if (name.empty() || tokenizer.encode(name + name, false) != std::vector{token, token}) {
    reject("its tokenizer has no added token {}, which config.json names for images", token);
  }
  return name;
}

size_t count_of(std::string_view text, std::string_view part) {
  size_t count = 0;
  for (size_t at = text.find(part); at != text.npos; at = text.find(part, at + part.size()))
    ++count;
  return count;
}

}  // namespace

std::vector<PlacedEncoderInput> MultiModalText::expand(std::vector<TokenId>& prompt) const {
  if (slots.empty()) return {};
  std::vector<TokenId> expanded;
  std::vector<PlacedEncoderInput> encoder_inputs;
  size_t seen = 0;
  for (const TokenId token : prompt) {
    size_t count = 1;
    if (std::ranges::count(tokens, token) > 0) {
      const size_t index = seen++;
      if (encoder_inputs.size() < slots.size() && slots[encoder_inputs.size()].index == index) {
        encoder_inputs.push_back({expanded.size(), slots[encoder_inputs.size()].encoder_input});
        count = encoder_inputs.back().encoder_input->tokens();
      }
    }
    expanded.insert(expanded.end(), count, token);
  }
  if (seen != placeholders)
    reject("an image's place in the prompt was lost in tokenizing or truncating it");
  prompt = std::move(expanded);
  return encoder_inputs;
}

Placeholders::Placeholders(const text::Tokenizer& tokenizer, const models::Encoder& encoder)
    : encoder_(encoder) {
  for (const TokenId token : encoder.placeholders) {
    const std::string name = token_name(tokenizer, token);
    kinds_.push_back({token, name, name, fmt::format("<|{}|>", random_hex())});
  }
  if (encoder.image_in_template)
    kinds_[0].in_template = token_name(tokenizer, *encoder.image_in_template);
  for (const TokenId token : encoder.delimiters)
    delimiters_.push_back(token_name(tokenizer, token));
}

std::vector<MultiModalItem::Kind> Placeholders::kinds_in(std::string_view text) const {
  std::vector<MultiModalItem::Kind> kinds;
  for (; !text.empty(); text.remove_prefix(1)) {
    for (size_t i = 0; i < kinds_.size(); ++i) {
      if (text.starts_with(kinds_[i].in_template))
        kinds.push_back(static_cast<MultiModalItem::Kind>(i));
    }
  }
  return kinds;
}

std::string Placeholders::mark(std::string_view source) const {
  std::string marked(source);
  for (const Kind& kind : kinds_) marked = replace_all(marked, kind.in_template, kind.mark);
  return marked;
}

MultiModalText Placeholders::resolve(std::string_view rendered,
                                     std::span<const media::MultiModalItem> items) const {
  const auto images = static_cast<size_t>(
      std::ranges::count(items, MultiModalItem::Kind::kImage, &MultiModalItem::kind));
  const std::pair marks(count_of(rendered, kinds_[0].mark),
                        kinds_.size() > 1 ? count_of(rendered, kinds_[1].mark) : 0);
  if (marks != std::pair(images, items.size() - images)) {
    reject("the chat template makes room for {} images and {} videos, and there are {} and {}",
           marks.first, marks.second, images, items.size() - images);
  }
  std::string unwrapped(rendered);
  for (size_t i = 0; i < kinds_.size(); ++i) {
    const auto [before, after] =
        encoder_.in_template(static_cast<MultiModalItem::Kind>(i), delimiters_);
    unwrapped = replace_all(unwrapped, fmt::format("{}{}{}", before, kinds_[i].mark, after),
                            kinds_[i].mark);
  }
  std::string_view rest = unwrapped;

  MultiModalText result{.tokens = encoder_.placeholders};
  const auto append = [&](std::string_view text) {
    result.text += text;
    for (const Kind& kind : kinds_) result.placeholders += count_of(text, kind.name);
  };
  for (const MultiModalItem& item : items) {
    const Kind& kind = kinds_[static_cast<size_t>(item.kind)];
    const size_t at = rest.find(kind.mark);
    if (at == rest.npos) reject("the chat template changes the order of images and videos");
    append(rest.substr(0, at));
    rest.remove_prefix(at + kind.mark.size());
    for (size_t i = 0; i < item.encoder_inputs.size(); ++i) {
      const auto [before, after] = encoder_.in_prompt(item, i, delimiters_);
      append(before);
      result.slots.push_back({result.placeholders, item.encoder_inputs[i]});
      append(kind.name + after);
    }
  }
  append(rest);
  return result;
}

}  // namespace isoline::loading
