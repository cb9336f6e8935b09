#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace isoline::text {

struct Character {
  enum class Status : uint8_t { kValid, kInvalid, kIncomplete };

  char32_t code;  // U+FFFD unless valid.
  size_t size;    // In bytes. For a bad sequence, its longest prefix that could have been good.
  Status status;
};

// `text` must not be empty.
Character first_character(std::string_view text);
Character last_character(std::string_view text);

std::vector<std::string_view> split_characters(std::string_view text);
size_t count_characters(std::string_view text);
std::string to_utf8(char32_t code);

bool is_valid_utf8(std::string_view text);
// Replaces each bad sequence with U+FFFD, as Python and Rust do.
std::string repair_utf8(std::string_view bytes);
// How many bytes at the end begin a character without finishing it.
size_t incomplete_suffix(std::string_view bytes);

bool is_white_space(char32_t code);
bool is_word_character(char32_t code);
bool is_cased(char32_t code);
std::string to_lower(std::string_view text);
std::string to_upper(std::string_view text);

enum class NormalForm : uint8_t { kNfc, kNfd, kNfkc, kNfkd };
// By Unicode 9, as in the `tokenizers` library. `text` must be valid.
std::string normalize(std::string_view text, NormalForm form);

}  // namespace isoline::text
