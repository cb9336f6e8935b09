#include "base/strings.h"

#include <fmt/format.h>
#include <openssl/evp.h>
#include <unistd.h>

#include <array>

#include "base/error.h"

namespace isoline {

std::string_view trim(std::string_view text, std::string_view characters) {
  const size_t first = text.find_first_not_of(characters);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(characters) - first + 1);
}

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> parts;
  for (size_t start = text.find_first_not_of(separators); start != text.npos;) {
    const size_t end = text.find_first_of(separators, start);
    parts.push_back(text.substr(start, end - start));
    start = text.find_first_not_of(separators, end);
  }
  return parts;
}

std::string percent_decode(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = text[i];
    if (byte == '%' && i + 2 < text.size()) {
      uint8_t code = 0;
      const char* end = text.data() + i + 3;
      if (std::from_chars(&text[i + 1], end, code, 16).ptr == end) {
        byte = code;
        i += 2;
      }
    }
    plain += static_cast<char>(byte);
  }
  return plain;
}

bool is_on(std::string_view word) {
  const std::string lower = ascii_lower(trim(word));
  return lower == "1" || lower == "on" || lower == "yes" || lower == "true";
}

std::string ascii_lower(std::string_view text) {
  std::string lowered(text);
  for (char& c : lowered) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lowered;
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

bool has_dotted_part(std::string_view path, std::string_view part) {
  const auto enclosed = [](std::string_view text) { return '.' + std::string(text) + '.'; };
  return enclosed(path).find(enclosed(part)) != std::string::npos;
}

std::string escape_html(std::string_view text) {
  std::string escaped(text);
  for (const auto& [from, to] :
       {std::pair("&", "&amp;"), {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&#34;"}, {"'", "&#39;"}}) {
    escaped = replace_all(escaped, from, to);
  }
  return escaped;
}

std::string to_base64(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                  reinterpret_cast<const unsigned char*>(bytes.data()),
                  static_cast<int>(bytes.size()));
  return text;
}

std::optional<std::string> from_base64(std::string_view text) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::array<uint8_t, 256> values{};  // Plus one.
  for (uint8_t next = 1; const char digit : kDigits) values[static_cast<uint8_t>(digit)] = next++;
  values['-'] = values['+'];
  values['_'] = values['/'];

  std::string bytes;
  bytes.reserve(text.size() / 4 * 3 + 2);
  uint32_t held = 0;
  size_t bits = 0;
  for (const char c : trim(trim(text), "=")) {
    const uint32_t value = values[static_cast<uint8_t>(c)];
    if (value == 0 && is_ascii_space(c)) continue;
    if (value == 0) return std::nullopt;
    held = held << 6U | (value - 1);
    bits += 6;
    if (bits < 8) continue;
    bits -= 8;
    bytes += static_cast<char>(held >> bits);
  }
  return bytes;
}

std::string random_hex() {
  std::array<unsigned char, 16> bytes{};
  if (::getentropy(bytes.data(), bytes.size()) != 0) fail("the system gives no random bytes");
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

}  // namespace isoline
