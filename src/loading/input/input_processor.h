#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/lazy.h"
#include "loading/input/placeholders.h"
#include "loading/input/sampling_params.h"
#include "loading/model/model_source.h"
#include "text/chat_template.h"
#include "text/grammar/token_trie.h"
#include "text/tokenizer.h"

namespace isoline::loading {

// How to talk to a model: its tokenizer, chat template, stop tokens and preferred sampling.
class InputProcessor {
 public:
  InputProcessor(const ModelSource& source, const Options& options);

  // Dummy weights may come without a tokenizer, and a base model without a chat template. Asking
  // for either then throws an InputError.
  bool has_tokenizer() const { return tokenizer_ != nullptr; }
  const text::Tokenizer& tokenizer() const;
  const text::ChatTemplate& chat_template() const;
  const Placeholders& placeholders() const;  // Throws if the model takes only text.
  // JSON: tokenizer_config.json's settings, with the special tokens and the template in use.
  const std::string& tokenizer_info() const;

  // A template of a request's own.
  text::ChatTemplate compile(text::ChatTemplate::Strings sources) const;
  // What a template should be given for a client's message, tools or variables, so that special
  // tokens in them stay text.
  Json escape(Json typed, bool is_assistants = false) const;
  // Takes what one of these templates made of messages with these items.
  MultiModalText resolve(std::string rendered, std::span<const media::MultiModalItem> items) const;
  // The tokens that a grammar can allow: no end tokens, and of special ones only markers. Built on
  // first use.
  const grammar::TokenTrie& token_trie() const { return token_trie_.get(); }

  const SamplingParams& default_params() const { return default_params_; }
  // The operator's max_new_tokens is a limit, where the model's own is only a default.
  size_t longest_reply() const { return longest_reply_; }
  // Each ends a reply. The tokenizer's own comes first.
  const std::vector<TokenId>& end_tokens() const { return end_tokens_; }

 private:
  void find_placeholders(const models::Encoder& encoder);
  void load_chat_template(const Files& files, const Options& options);
  grammar::TokenTrie make_token_trie(size_t vocabulary_size) const;
  void load_generation_config(const ModelSource& source, const Options& options);

  std::unique_ptr<text::Tokenizer> tokenizer_;
  std::string tokenizer_info_;
  bool escapes_;
  std::optional<Placeholders> placeholders_;
  std::string why_text_only_ = "this model takes only text";
  std::optional<text::ChatTemplate> chat_template_;
  std::string why_no_template_ = "this model has no chat template; give one with --chat-template";
  SamplingParams default_params_;
  size_t longest_reply_ = SIZE_MAX;
  std::vector<TokenId> end_tokens_;
  Lazy<grammar::TokenTrie> token_trie_;
};

// The model's own, unless --tokenizer names others.
std::shared_ptr<const Files> tokenizer_files(const ModelSource& source, const Options& options);

// --chat-template takes a file, or the text itself.
std::string read_given_template(const std::string& given);

}  // namespace isoline::loading
