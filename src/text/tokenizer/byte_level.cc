#include "text/tokenizer/byte_level.h"

#include <array>

#include "text/unicode.h"

namespace isoline::text {
namespace {

// Printable Latin-1 stands for itself. The other bytes take the codes from 256 up, in order.
struct Alphabet {
  std::array<char32_t, 256> code_of{};
  std::array<int, 512> byte_of{};

  constexpr Alphabet() {
    byte_of.fill(-1);
    char32_t next = 256;
    for (int byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
      code_of[byte] = printable ? byte : next++;
      byte_of[code_of[byte]] = byte;
    }
  }
};

constexpr Alphabet kAlphabet;

}  // namespace

std::string spell_bytes(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) text += to_utf8(kAlphabet.code_of[static_cast<uint8_t>(byte)]);
  return text;
}

std::optional<std::string> unspell_bytes(std::string_view text) {
  std::string bytes;
  while (!text.empty()) {
    const Character character = first_character(text);
    if (character.code >= kAlphabet.byte_of.size() || kAlphabet.byte_of[character.code] < 0) {
      return std::nullopt;
    }
    bytes += static_cast<char>(kAlphabet.byte_of[character.code]);
    text.remove_prefix(character.size);
  }
  return bytes;
}

}  // namespace isoline::text
