#include "text/tokenizer/vocabulary.h"

#include <fmt/core.h>

#include "base/json.h"
#include "text/tokenizer/bpe.h"

namespace isoline::text {
namespace {

std::vector<std::string> tokens_by_id(const JsonFields& ids) {
  std::vector<std::string> tokens;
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

Vocabulary::Vocabulary(std::vector<std::string> tokens) : tokens_(std::move(tokens)) {
  ids_.reserve(tokens_.size());
  for (size_t id = 0; id < tokens_.size(); ++id) {
    if (!tokens_[id].empty()) ids_[tokens_[id]] = static_cast<TokenId>(id);
  }
}

std::optional<TokenId> Vocabulary::find(std::string_view token) const {
  const auto found = ids_.find(token);
  return found != ids_.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace isoline::text
