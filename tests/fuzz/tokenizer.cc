// A tokenizer's files, and a text to encode and decode with it.

#include "fuzz/driver/input.h"
#include "text/chat_template.h"
#include "text/detokenizer.h"
#include "text/unicode.h"

namespace isoline::fuzz {

void run(const Input& input) {
  const test::TemporaryFolder folder;
  input.write(folder, {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
                       "vocab.txt", "tiktoken.model"});
  const FolderFiles files(folder.path());
  const text::Tokenizer tokenizer(files);
  text::ChatTemplate::find_sources(files);

  as_a_request([&] {
    const std::string text = text::repair_utf8(input["text"]);
    const std::vector<TokenId> tokens = tokenizer.encode(text, true);
    check(tokenizer.encode_within(text, true, 16).value_or(tokens) == tokens,
          "a limit does not change the tokens");
    std::vector<TokenId> arbitrary;
    for (const char byte : input["text"]) arbitrary.push_back(static_cast<uint8_t>(byte) % 32);
    check(text::is_valid_utf8(text::decode(tokenizer, tokens, true)) &&
              text::is_valid_utf8(text::decode(tokenizer, arbitrary, false)),
          "decoded text is UTF-8");
  });
}

}  // namespace isoline::fuzz
