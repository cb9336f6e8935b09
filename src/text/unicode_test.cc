#include "text/unicode.h"

#include <gtest/gtest.h>
#include <iconv.h>

#include <array>
#include <optional>
#include <random>

namespace isoline::text {
namespace {

// The C library's reading of the bytes; none if they are not UTF-8.
std::optional<std::u32string> converted(std::string bytes) {
  static const iconv_t kConverter = iconv_open("UTF-32LE", "UTF-8");
  std::u32string codes(bytes.size(), 0);
  char* in = bytes.data();
  auto* out = reinterpret_cast<char*>(codes.data());
  size_t in_left = bytes.size();
  size_t out_left = codes.size() * sizeof(char32_t);
  if (iconv(kConverter, &in, &in_left, &out, &out_left) != 0) return std::nullopt;
  return codes.substr(0, codes.size() - out_left / sizeof(char32_t));
}

TEST(Utf8, EveryCodePointIsWrittenAndReadBack) {
  for (char32_t code = 0; code <= 0x10FFFF; code = code == 0xD7FF ? 0xE000 : code + 1) {
    const std::string text = to_utf8(code);
    ASSERT_EQ(converted(text), std::u32string{code});
    ASSERT_EQ(first_character(text + "a").code, code);
    ASSERT_EQ(last_character("é" + text).code, code);
    ASSERT_EQ(incomplete_suffix(text), 0U);
    for (size_t size = 1; size < text.size(); ++size) {
      ASSERT_EQ(incomplete_suffix("é" + text.substr(0, size)), size);
    }
  }
}

TEST(Utf8, ValidityIsAsTheCLibraryJudgesIt) {
  // The bytes on either side of each rule.
  constexpr std::string_view kEdges =
      "a\x7F\x80\x8F\x90\x9F\xA0\xBF\xC0\xC1\xC2\xDF\xE0\xE1\xED\xEF\xF0\xF1\xF4\xF5\xFF";
  std::mt19937 random(1);
  for (int round = 0; round < 100'000; ++round) {
    std::string bytes(1 + random() % 5, 0);
    for (char& byte : bytes) byte = kEdges[random() % kEdges.size()];
    const bool valid = converted(bytes).has_value();
    const std::string repaired = repair_utf8(bytes);
    ASSERT_EQ(is_valid_utf8(bytes), valid) << testing::PrintToString(bytes);
    ASSERT_EQ(repaired == bytes, valid) << testing::PrintToString(bytes);
    ASSERT_TRUE(converted(repaired)) << testing::PrintToString(bytes);
  }
}

// The expected texts are those of Python's bytes.decode(errors="replace").
TEST(Utf8, RepairReplacesEachLongestPrefixOfACharacterOnce) {
  constexpr auto kCases = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"\x80\xBF", "��"},            // No lead byte.
      {"\xF0\x9F\x99x", "�x"},       // Interrupted.
      {"é\xE4\xBD", "é�"},           // Cut off.
      {"\xE4\xE4\xBD\xA0", "�你"},   // Started twice.
      {"\xE0\x80\xAF", "���"},       // Overlong.
      {"\xED\xA0\x80", "���"},       // A surrogate.
      {"\xF4\x90\x80\x80", "����"},  // Past U+10FFFF.
  });
  for (const auto& [bytes, text] : kCases) EXPECT_EQ(repair_utf8(bytes), text);
}

}  // namespace
}  // namespace isoline::text
