#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/escaper.h"
#include "text/tokenizer/stages.h"
#include "text/tokenizer/vocabulary.h"

namespace isoline::text {

// Text to tokens as the `tokenizers` library does it. Safe to share between threads.
class Tokenizer {
 public:
  // Reads tokenizer.json, and the tokens that tokenizer_config.json adds or names.
  explicit Tokenizer(const Files& files);
  static bool is_among(const Files& files) {
    return files.has("tokenizer.json") || files.has("vocab.txt") || files.has("tiktoken.model");
  }

  // Whether the token gives a reply its structure; see text/markers.h.
  bool is_marker(std::string_view name) const;

  // `add_special` adds what the post-processor puts around a sequence, such as BOS.
  std::vector<TokenId> encode(std::string_view text, bool add_special) const;
  // Gives up early on a text of more than `limit` tokens.
  std::optional<std::vector<TokenId>> encode_within(std::string_view text, bool add_special,
                                                    size_t limit) const;

  const PostProcessor::Pair& pair_template() const { return post_processor_.pair; }

  // Some tokenizers do not call their turn delimiters special, such as DeepSeek's <｜User｜>. Has
  // the escaper take in the added tokens of that form which a chat template writes.
  void escape_delimiters_of(std::string_view chat_template);
  // What it has escaped is encoded as ordinary text.
  const Escaper& escaper() const { return escaper_; }

  // One more than the highest id. A model's vocabulary may be larger, and the functions below take
  // the ids beyond as tokens that spell nothing.
  size_t size() const { return bytes_.size(); }
  std::string_view name_of(TokenId id) const;
  // Need not be whole characters.
  std::string_view bytes_of(TokenId id) const { return bytes_[id]; }
  // The same, for the first token of a text.
  std::string opening_bytes_of(TokenId id) const;
  bool is_special(TokenId id) const { return static_cast<size_t>(id) < size() && special_[id]; }
  std::optional<TokenId> find(std::string_view name) const;

  // Such as {"eos_token", "<|im_end|>"}.
  const std::map<std::string, std::string>& named_tokens() const { return named_tokens_; }

 private:
  Tokenizer(const Files& files, const JsonFields& file);
  void add_token(const JsonFields& fields, size_t id);
  void read_config(const Files& files);
  void encode_as_text(std::string_view word, std::vector<TokenId>& tokens) const;

  Normalizer normalizer_;
  PreTokenizer pre_tokenizer_;
  std::unique_ptr<const Vocabulary> model_;
  PostProcessor post_processor_;
  TokenDecoder decoder_;
  AddedTokenFinder raw_tokens_;
  AddedTokenFinder normalized_tokens_;
  std::map<std::string, TokenId, std::less<>> added_ids_;
  std::map<TokenId, std::string> added_names_;
  std::vector<bool> special_;
  PackedStrings bytes_;
  Escaper escaper_;
  std::map<std::string, std::string> named_tokens_;
};

}  // namespace isoline::text
