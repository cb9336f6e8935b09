#include "text/tokenizer.h"

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "text/markers.h"
#include "text/tokenizer/bert.h"
#include "text/unicode.h"

namespace isoline::text {

Tokenizer::Tokenizer(const Files& files) : Tokenizer(files, read_tokenizer_file(files)) {}

Tokenizer::Tokenizer(const Files& files, const JsonFields& file)
    : normalizer_(file),
      pre_tokenizer_(file),
      model_(Vocabulary::read(file.require<JsonFields>("model"))),
      post_processor_(file),
      decoder_(file),
      special_(model_->tokens().size()) {
  for (const JsonFields& token : file.list<JsonFields>("added_tokens")) {
    add_token(token, token.require<size_t>("id"));
  }
  read_config(files);
  for (size_t id = 0; id < special_.size(); ++id) {
    const std::string_view name = name_of(static_cast<TokenId>(id));
    bytes_.push_back(name.empty() ? "" : decoder_(std::string(name), false));
  }
}

void Tokenizer::add_token(const JsonFields& fields, size_t id) {
  if (id >= kMaxVocabulary) {
    fields.reject("id", fmt::format("is {}; the limit is {}", id, kMaxVocabulary - 1));
  }
  const bool special = fields.get("special", false);
  const AddedToken token{.id = static_cast<TokenId>(id),
                         .content = fields.require<std::string>("content"),
                         .special = special,
                         .normalized = fields.get("normalized", !special),
                         .single_word = fields.get("single_word", false),
                         .strip_left = fields.get("lstrip", false),
                         .strip_right = fields.get("rstrip", false)};
  const std::string spelling = token.normalized ? normalizer_(token.content) : token.content;
  (token.normalized ? normalized_tokens_ : raw_tokens_).add(spelling, token);
  if (special) escaper_.add(token);
  added_ids_[token.content] = token.id;
  added_names_[token.id] = spelling;
  special_.resize(std::max(special_.size(), id + 1));
  special_[id] = special;
}

void Tokenizer::read_config(const Files& files) {
  const JsonFields config = files.read_json_if_present("tokenizer_config.json");
  // Some checkpoints list tokens here that their tokenizer.json lacks.
  if (const auto added = config.get<JsonFields>("added_tokens_decoder")) {
    for (const auto& [key, value] : added->json().items()) {
      const std::optional<size_t> id = parse_number<size_t>(key);
      if (!id) added->reject(key, "is not a token id");
      const auto token = added->convert<JsonFields>(value, key);
      if (!added_ids_.contains(token.require<std::string>("content"))) add_token(token, *id);
    }
  }

  // The separate map is the older place, and counts only in checkpoints of that age.
  std::vector<JsonFields> sources{config};
  if (!config.has("added_tokens_decoder")) {
    sources.push_back(files.read_json_if_present("special_tokens_map.json"));
  }
  for (const JsonFields& source : sources) {
    for (const auto& [key, value] : source.json().items()) {
      if (!key.ends_with("_token")) continue;
      if (value.is_string()) named_tokens_[key] = value.get<std::string>();
      if (value.is_object()) {
        named_tokens_[key] = source.require<JsonFields>(key).require<std::string>("content");
      }
    }
  }
}

std::vector<TokenId> Tokenizer::encode(std::string_view text, bool add_special) const {
  return *encode_within(text, add_special, SIZE_MAX);
}

std::optional<std::vector<TokenId>> Tokenizer::encode_within(std::string_view text,
                                                             bool add_special, size_t limit) const {
  struct TooMany {};
  if (!is_valid_utf8(text)) reject("the text is not valid UTF-8");
  std::vector<TokenId> tokens;
  if (add_special) tokens = post_processor_.before;

  bool at_start = true;
  const auto on_token = [&](TokenId id) {
    tokens.push_back(id);
    at_start = false;
  };
  const auto on_normalized = [&](std::string_view stretch) {
    const bool is_escaped = escaper_.is_escaped(stretch);
    const std::string plain = is_escaped ? escaper_.unescape(stretch) : "";
    const auto on_word = [&](std::string_view word) {
      const bool may_not_fit = tokens.size() + word.size() > limit;
      if (may_not_fit && tokens.size() + model_->least_tokens(word) > limit) throw TooMany{};
      is_escaped ? encode_as_text(word, tokens) : model_->encode(word, tokens);
    };
    pre_tokenizer_(is_escaped ? plain : stretch, std::exchange(at_start, false), on_word);
  };
  try {
    raw_tokens_.cut(text, on_token, [&](std::string_view stretch) {
      normalized_tokens_.cut(normalizer_(stretch), on_token, on_normalized);
    });
  } catch (const TooMany&) {
    return std::nullopt;
  }

  if (add_special) {
    tokens.insert(tokens.end(), post_processor_.after.begin(), post_processor_.after.end());
  }
  if (tokens.size() > limit) return std::nullopt;
  return tokens;
}

void Tokenizer::escape_delimiters_of(std::string_view chat_template) {
  for (const auto& [content, id] : added_ids_) {
    const bool has_bars = content.starts_with("<|") || content.starts_with("<｜");
    if (has_bars && chat_template.find(content) != chat_template.npos) escaper_.add({id, content});
  }
}

// Some vocabularies can merge their way to a special token, which is then spelled out.
void Tokenizer::encode_as_text(std::string_view word, std::vector<TokenId>& tokens) const {
  std::vector<TokenId> merged;
  model_->encode(word, merged);
  for (const TokenId id : merged) {
    if (!is_special(id) || word.find(model_->tokens()[id]) == word.npos) {
      tokens.push_back(id);
      continue;
    }
    for (const std::string_view character : split_characters(model_->tokens()[id]))
      model_->encode(character, tokens);
  }
}

bool Tokenizer::is_marker(std::string_view name) const {
  return std::ranges::count(kMarkers, name) > 0 ||
         (std::ranges::count(kHarmonyMarkers, name) > 0 && find(kHarmonyMarkers.front()));
}

std::string_view Tokenizer::name_of(TokenId id) const {
  const auto added = added_names_.find(id);
  return added != added_names_.end() ? added->second : model_->tokens()[id];
}

std::string Tokenizer::opening_bytes_of(TokenId id) const {
  return decoder_(std::string(name_of(id)), true);
}

std::optional<TokenId> Tokenizer::find(std::string_view name) const {
  const auto added = added_ids_.find(name);
  return added != added_ids_.end() ? added->second : model_->find(name);
}

}  // namespace isoline::text
