#include "text/tokenizer/vocabulary.h"

#include <fmt/core.h>

#include "base/json.h"
#include "text/tokenizer/bpe.h"

namespace isoline::text {
namespace {

std::vector<std::string_view> tokens_by_id(const JsonFields& ids) {
  std::vector<std::string_view> tokens;
  for (const auto& [token, value] : ids.json().get_ref<const Json::object_t&>()) {
    const auto id = ids.convert<size_t>(value, token);
    if (id >= kMaxVocabulary)
      ids.reject(token, fmt::format("has id {}; the limit is {}", id, kMaxVocabulary - 1));
    tokens.resize(std::max(tokens.size(), id + 1));
    if (!tokens[id].empty()) ids.reject(token, fmt::format("shares id {} with another token", id));
    tokens[id] = token;
  }
  return tokens;
}

// Old files do not say.
std::string type_of_model(const JsonFields& model) {
  if (model.has("unk_id")) return model.get<std::string>("type", "Unigram");
  return model.get<std::string>("type",
                                model.has("max_input_chars_per_word") ? "WordPiece" : "BPE");
}

}  // namespace

std::unique_ptr<const Vocabulary> Vocabulary::read(const JsonFields& model) {
  const std::string type = type_of_model(model);
  if (type == "WordPiece") return read_word_piece(model);
  if (type == "Unigram") return read_unigram(model);
  if (type != "BPE")
    model.reject("type",
                 fmt::format("is '{}'; only BPE, WordPiece and Unigram are supported", type));
  return std::make_unique<Bpe>(model);
}

Vocabulary::Vocabulary(const JsonFields& ids) : Vocabulary(tokens_by_id(ids)) {}

Vocabulary::Vocabulary(const std::vector<std::string_view>& tokens) {
  std::vector<TokenId> used;
  for (const std::string_view token : tokens) {
    if (!token.empty()) used.push_back(static_cast<TokenId>(tokens_.size()));
    tokens_.push_back(token);
    longest_token_ = std::max(longest_token_, token.size());
  }
  ids_ = {used, [&](TokenId id) { return std::hash<std::string_view>()(tokens_[id]); }};
}

std::optional<TokenId> Vocabulary::find(std::string_view token) const {
  const TokenId* found = ids_.find(std::hash<std::string_view>()(token),
                                   [&](TokenId id) { return tokens_[id] == token; });
  return found != nullptr ? std::optional(*found) : std::nullopt;
}

}  // namespace isoline::text
