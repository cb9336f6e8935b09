#pragma once

#include <span>
#include <string>

#include "media/encoder_input.h"
#include "models/encoder.h"
#include "text/tokenizer.h"

namespace isoline::loading {

// An encoder input, which takes the place of as many of the prompt's tokens as it has.
struct PlacedEncoderInput {
  size_t first;
  std::shared_ptr<const media::EncoderInput> encoder_input;
};

// A prompt as text, with one placeholder token for each encoder input.
struct MultiModalText {
  struct Slot {
    size_t index;  // Among all the placeholder tokens in the text, those that users typed too.
    std::shared_ptr<const media::EncoderInput> encoder_input;
  };

  std::string text;
  std::vector<Slot> slots;
  size_t placeholders = 0;
  std::vector<TokenId> tokens;

  // Repeats each encoder input's placeholder in the tokens of the text, once for each of its own.
  std::vector<PlacedEncoderInput> expand(std::vector<TokenId>& prompt) const;
};

// Finds where a chat template put images and videos. Users can type the same placeholders, so in
// the template's source they are swapped for marks that nobody can guess. What users type stays an
// ordinary token.
class Placeholders {
 public:
  // Throws an InputError if the tokenizer lacks the encoder's tokens.
  Placeholders(const text::Tokenizer& tokenizer, const models::Encoder& encoder);

  // Of the placeholders in a text, in order.
  std::vector<media::MultiModalItem::Kind> kinds_in(std::string_view text) const;
  std::string mark(std::string_view source) const;
  // `rendered` comes from a marked template, which was given these items in this order.
  MultiModalText resolve(std::string_view rendered,
                         std::span<const media::MultiModalItem> items) const;

 private:
  struct Kind {
    TokenId token;
    std::string name;
    std::string in_template;
    std::string mark;
  };

  std::vector<Kind> kinds_;  // By media::MultiModalItem::Kind.
  const models::Encoder& encoder_;
  std::vector<std::string> delimiters_;
};

}  // namespace isoline::loading
