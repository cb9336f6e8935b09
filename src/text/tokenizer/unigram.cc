#include <fmt/core.h>

#include <algorithm>

#include "base/cancellation.h"
#include "base/json.h"
#include "text/tokenizer/vocabulary.h"
#include "text/unicode.h"

namespace isoline::text {
namespace {

constexpr size_t kMaxPieceBytes = 256;
constexpr double kUnknownPenalty = 10;

std::vector<std::string_view> read_pieces(const JsonFields& model) {
  const Json* entries = model.find("vocab");
  if (entries == nullptr || !entries->is_array() || entries->size() > kMaxVocabulary)
    model.reject("vocab", fmt::format("must be a list of at most {} tokens", kMaxVocabulary));
  std::vector<std::string_view> pieces;
  for (const Json& entry : *entries) {
    if (!entry.is_array() || entry.size() != 2 || !entry[0].is_string() || !entry[1].is_number() ||
        entry[0].get_ref<const std::string&>().size() > kMaxPieceBytes) {
      model.reject(fmt::format("vocab[{}]", pieces.size()),
                   fmt::format("must be a token of up to {} bytes and its score", kMaxPieceBytes));
    }
    pieces.emplace_back(entry[0].get_ref<const std::string&>());
  }
  return pieces;
}

// SentencePiece's: of all the ways to cut a word, the one whose scores add up to the most.
class Unigram final : public Vocabulary {
 public:
  explicit Unigram(const JsonFields& model)
      : Vocabulary(read_pieces(model)), unknown_(model.require<TokenId>("unk_id")) {
    if (unknown_ < 0 || std::cmp_greater_equal(unknown_, tokens().size()))
      model.reject("unk_id", "is not in the vocabulary");
    if (model.get("byte_fallback", false)) model.reject("byte_fallback", "is not supported");
    for (const Json& entry : *model.find("vocab")) scores_.push_back(entry[1]);
    unknown_score_ = std::ranges::min(scores_) - kUnknownPenalty;
  }

  void encode(std::string_view word, std::vector<TokenId>& out) const override {
    const std::vector<Path> best = find_paths(word);
    const size_t first = out.size();
    for (size_t end = word.size(); end > 0;) {
      const TokenId id = best[end].last;
      size_t start = best[end].start;
      // Unknown characters in a row are one token.
      while (id == unknown_ && start > 0 && best[start].last == unknown_) start = best[start].start;
      out.push_back(id == unknown_ ? find(word.substr(start, end - start)).value_or(id) : id);
      end = start;
    }
    std::reverse(out.begin() + static_cast<ptrdiff_t>(first), out.end());
  }

 private:
  // The best way to a byte of the word.
  struct Path {
    double score = 0;
    uint32_t start = 0;  // Of its last token.
    TokenId last = -1;
  };

  std::vector<Path> find_paths(std::string_view word) const {
    std::vector<Path> best(word.size() + 1);
    for (size_t start = 0, first = 0; start < word.size(); start += first) {
      throw_if_cancelled();
      first = first_character(word.substr(start)).size;
      const auto offer = [&](size_t size, TokenId id, double score) {
        Path& path = best[start + size];
        score += best[start].score;
        if (path.last < 0 || score > path.score) path = {score, static_cast<uint32_t>(start), id};
      };
      for (size_t size = first;; size += first_character(word.substr(start + size)).size) {
        const std::optional<TokenId> id = find(word.substr(start, size));
        if (id) offer(size, *id, scores_[*id]);
        if (!id && size == first) offer(size, unknown_, unknown_score_);
        if (size >= longest_token() || start + size == word.size()) break;
      }
    }
    return best;
  }

  TokenId unknown_;
  std::vector<double> scores_;
  double unknown_score_;
};

}  // namespace

std::unique_ptr<const Vocabulary> read_unigram(const JsonFields& model) {
  return std::make_unique<Unigram>(model);
}

}  // namespace isoline::text
