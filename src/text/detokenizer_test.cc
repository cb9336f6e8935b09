#include "text/detokenizer.h"

#include <fmt/core.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <random>

#include "base/file.h"
#include "base/json.h"
#include "text/unicode.h"

namespace isoline::text {
namespace {

// Ids below 256 are the bytes.
constexpr TokenId kWord = 256;
constexpr TokenId kSpecial = 257;
constexpr TokenId kUnused = 300;

// Decodes as Llama 2's does.
std::unique_ptr<Tokenizer> load_tokenizer() {
  Json file = Json::parse(R"({
    "model": {"vocab": {"▁word": 256}, "merges": []},
    "added_tokens": [{"id": 257, "content": "<s>", "special": true}],
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
      {"type": "ByteFallback"},
      {"type": "Fuse"},
      {"type": "Strip", "content": " ", "start": 1, "stop": 0}]}})");
  for (int byte = 0; byte < 256; ++byte) {
    file["model"]["vocab"][fmt::format("<0x{:02X}>", byte)] = byte;
  }

  const std::filesystem::path folder =
      fmt::format("{}detokenizer-{}", testing::TempDir(), getpid());
  std::filesystem::create_directory(folder);
  write_file_atomically(folder / "tokenizer.json", to_text(file));
  auto tokenizer = std::make_unique<Tokenizer>(FolderFiles(folder));
  std::filesystem::remove_all(folder);
  return tokenizer;
}

const Tokenizer& tokenizer() {
  static const auto kTokenizer = load_tokenizer();
  return *kTokenizer;
}

TEST(Detokenizer, ACharacterComesOutWholeWithItsLastByte) {
  Detokenizer detokenizer(tokenizer(), true);
  for (const TokenId token : {0xF0, 0x9F, kSpecial, 0x99}) EXPECT_EQ(detokenizer.push(token), "");
  EXPECT_EQ(detokenizer.push(0x82), "🙂");
  EXPECT_EQ(detokenizer.finish(), "");
}

TEST(Detokenizer, AnUnfinishedCharacterIsReplacedOnceItCannotFinish) {
  Detokenizer detokenizer(tokenizer(), true);
  EXPECT_EQ(detokenizer.push(0xE4), "");
  EXPECT_EQ(detokenizer.push(kWord), "� word");
  EXPECT_EQ(detokenizer.push(0xE4), "");
  EXPECT_EQ(detokenizer.finish(), "�");
}

TEST(Detokenizer, OnlyTheSpaceThatOpensTheWholeTextIsDropped) {
  EXPECT_EQ(decode(tokenizer(), std::array{kSpecial, kWord, kWord}, true), "word word");
  EXPECT_EQ(decode(tokenizer(), std::array{kSpecial, kWord}, false), "<s> word");
  EXPECT_EQ(Detokenizer(tokenizer(), true, std::array{kSpecial}).push(kWord), "word");
  EXPECT_EQ(Detokenizer(tokenizer(), true, std::array{kWord}).push(kWord), " word");
}

TEST(Detokenizer, AnIdBeyondTheTokenizerSpellsNothing) {
  EXPECT_EQ(decode(tokenizer(), std::array{kUnused, kWord, kUnused}, false), "word");
}

TEST(Detokenizer, EveryPieceIsValidAndTogetherTheyAreTheRepairedText) {
  constexpr std::array kBytes{0x61, 0x80, 0x90, 0xA0, 0xBF, 0xC2,
                              0xE0, 0xE4, 0xED, 0xF0, 0xF4, 0xFF};
  std::mt19937 random(1);
  for (int round = 0; round < 20'000; ++round) {
    Detokenizer detokenizer(tokenizer(), true);
    std::string bytes;
    std::string shown;
    for (int i = 0; i < 10; ++i) {
      const TokenId byte = kBytes[random() % kBytes.size()];
      bytes += static_cast<char>(byte);
      const std::string piece = detokenizer.push(byte);
      ASSERT_TRUE(is_valid_utf8(piece)) << testing::PrintToString(bytes);
      shown += piece;
    }
    ASSERT_EQ(shown + detokenizer.finish(), repair_utf8(bytes)) << testing::PrintToString(bytes);
  }
}

}  // namespace
}  // namespace isoline::text
