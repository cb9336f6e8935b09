#include "text/tokenizer/vocabulary.h"
#include "text/unicode.h"

namespace isoline::text {
namespace {

// BERT's: the longest token that starts the word, and so on. If any part has none, the whole word
// is unknown.
class WordPiece final : public Vocabulary {
 public:
  explicit WordPiece(const JsonFields& model)
      : Vocabulary(model.require<JsonFields>("vocab")),
        prefix_(model.get<std::string>("continuing_subword_prefix", "##")),
        longest_word_(model.get<size_t>("max_input_chars_per_word", 100)) {
    const std::optional<TokenId> unknown = find(model.get<std::string>("unk_token", "[UNK]"));
    if (!unknown) model.reject("unk_token", "is not in the vocabulary");
    unknown_ = *unknown;
  }

  void encode(std::string_view word, std::vector<TokenId>& out) const override {
    if (count_characters(word) > longest_word_) return out.push_back(unknown_);
    const size_t first = out.size();
    for (std::string_view prefix; !word.empty(); prefix = prefix_) {
      std::string piece = std::string(prefix).append(word.substr(0, longest_token()));
      while (piece.size() > prefix.size() && !find(piece)) piece.pop_back();
      if (piece.size() == prefix.size()) {
        out.resize(first);
        return out.push_back(unknown_);
      }
      out.push_back(*find(piece));
      word.remove_prefix(piece.size() - prefix.size());
    }
  }

 private:
  std::string prefix_;
  size_t longest_word_;  // In characters.
  TokenId unknown_;
};

}  // namespace

std::unique_ptr<const Vocabulary> read_word_piece(const JsonFields& model) {
  return std::make_unique<WordPiece>(model);
}

}  // namespace isoline::text
