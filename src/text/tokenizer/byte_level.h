#pragma once

#include <optional>
#include <string>
#include <string_view>

// Byte-level vocabularies spell each byte as a printable character: a space is "Ġ".
namespace isoline::text {

std::string spell_bytes(std::string_view bytes);

// None if the text holds a character that stands for no byte.
std::optional<std::string> unspell_bytes(std::string_view text);

}  // namespace isoline::text
