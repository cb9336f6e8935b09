#include "loading/input/input_processor.h"

#include <malloc.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "gguf/checkpoint.h"
#include "loading/model/identity.h"
#include "models/blocks/config.h"
#include "text/markers.h"

namespace isoline::loading {

namespace {

// The markers in an assistant's message were tokens when the model wrote them.
void escape_strings(Json& value, const text::Escaper& escaper, bool is_assistants) {
  if (value.is_string()) value = escaper.escape(value.get_ref<std::string&>(), is_assistants);
  if (value.is_array()) {
    for (Json& item : value) escape_strings(item, escaper, is_assistants);
  }
  if (!value.is_object()) return;
  Json object = Json::object();
  for (const auto& [key, member] : value.items()) {
    escape_strings(member, escaper, is_assistants);
    append_member(object, escaper.escape(key), std::move(member));
  }
  value = std::move(object);
}

std::string describe(const text::Tokenizer& tokenizer, const Files& files,
                     const text::ChatTemplate::Strings& templates) {
  Json info = files.read_json_if_present("tokenizer_config.json").json();
  for (const char* key : {"added_tokens_decoder", "chat_template", "tokenizer_file", "vocab_file",
                          "merges_file", "name_or_path"}) {
    info.erase(key);
  }
  info.emplace("tokenizer_class", "PreTrainedTokenizerFast");
  for (const auto& [name, token] : tokenizer.named_tokens()) info[name] = token;
  if (templates.contains("default")) info["chat_template"] = templates.at("default");
  return to_text(info);
}

}  // namespace

std::shared_ptr<const Files> tokenizer_files(const ModelSource& source, const Options& options) {
  if (!options.tokenizer && !options.tokenizer_revision)
    return {source.checkpoint, &source.files()};
  const std::string name = options.tokenizer.value_or(options.model);
  checkpoint::Wanted wanted = wanted_of(name, options);
  wanted.revision = options.tokenizer_revision.value_or(wanted.revision);
  const checkpoint::Folder folder = checkpoint::locate(name, wanted);
  return folder.gguf ? gguf::open_tokenizer(folder) : std::make_shared<FolderFiles>(folder.path);
}

std::string read_given_template(const std::string& given) {
  return given.find_first_of("{}\n") != std::string::npos ? given : read_text_file(given);
}

InputProcessor::InputProcessor(const ModelSource& source, const Options& options)
    : escapes_(!options.special_tokens_in_messages),
      token_trie_(
          [this, size = source.model.graph.vocabulary_size()] { return make_token_trie(size); }) {
  const std::shared_ptr<const Files> files = tokenizer_files(source, options);
  if (!options.skip_tokenizer_init && text::Tokenizer::is_among(*files)) {
    tokenizer_ = std::make_unique<text::Tokenizer>(*files);
    ::malloc_trim(0);  // Its parsed JSON would else stay resident beside the weights.
    if (source.model.encoder) find_placeholders(*source.model.encoder);
    load_chat_template(*files, options);
  } else if (!options.skip_tokenizer_init && (!is_dummy(source) || options.tokenizer)) {
    fail("{} has no tokenizer.json; name a folder or model that has one with --tokenizer",
         files->location().string());
  }
  if (!options.media.wants_encoder()) {
    why_text_only_ = "--language-model-only or --limit-mm-per-prompt allows only text";
  }
  load_generation_config(source, options);
}

void InputProcessor::find_placeholders(const models::Encoder& encoder) {
  try {
    placeholders_.emplace(*tokenizer_, encoder);
  } catch (const InputError& error) {
    why_text_only_ = fmt::format("this model takes only text, since {}", error.what());
    log::warning("{}", why_text_only_);
  }
}

text::ChatTemplate InputProcessor::compile(text::ChatTemplate::Strings sources) const {
  for (auto& [name, source] : sources) {
    if (placeholders_) source = placeholders_->mark(source);
  }
  return {sources, tokenizer().named_tokens()};
}

Json InputProcessor::escape(Json typed, bool is_assistants) const {
  if (escapes_) escape_strings(typed, tokenizer().escaper(), is_assistants);
  return typed;
}

MultiModalText InputProcessor::resolve(std::string rendered,
                                       std::span<const media::MultiModalItem> items) const {
  return placeholders_ ? placeholders_->resolve(rendered, items)
                       : MultiModalText{std::move(rendered)};
}

const Placeholders& InputProcessor::placeholders() const {
  if (!placeholders_) throw InputError(why_text_only_);
  return *placeholders_;
}

void InputProcessor::load_chat_template(const Files& files, const Options& options) {
  const text::ChatTemplate::Strings sources =
      options.chat_template
          ? text::ChatTemplate::Strings{{"default", read_given_template(*options.chat_template)}}
          : text::ChatTemplate::find_sources(files);
  for (const auto& [name, source] : sources) tokenizer_->escape_delimiters_of(source);
  tokenizer_info_ = describe(*tokenizer_, files, sources);
  try {
    if (!sources.empty()) chat_template_.emplace(compile(sources));
  } catch (const Error& error) {
    if (options.chat_template) throw;
    // Completions do not need it.
    why_no_template_ = fmt::format("this model's template is unusable: {}", error.what());
    log::warning("{}; chat requests will be refused", why_no_template_);
  }
}

void InputProcessor::load_generation_config(const ModelSource& source, const Options& options) {
  const size_t vocabulary_size = source.model.graph.vocabulary_size();
  const bool own = options.has_own_generation_config();
  const std::string name = "generation_config.json";
  const FolderFiles given(options.generation_config);
  const JsonFields config = own ? source.files().read_json_if_present(name) : given.read_json(name);

  const auto take_defaults = [&](const JsonFields& fields, const std::string& origin) {
    default_params_.read_distribution(fields);
    if (fields.has("max_new_tokens"))
      default_params_.max_tokens = fields.get<size_t>("max_new_tokens");
    try {
      default_params_.validate(vocabulary_size, 0);
    } catch (const InputError& error) {
      fail("{}: {}", origin, error.what());
    }
  };
  if (options.generation_config != "vllm")
    take_defaults(config, (own ? source.files() : given).path_of(name));
  const std::string flag = "--override-generation-config";
  const JsonFields overrides = JsonFields::parse(options.override_generation_config, flag);
  overrides.allow_only({"temperature", "top_k", "top_p", "min_p", "repetition_penalty",
                        "presence_penalty", "frequency_penalty", "max_new_tokens"});
  take_defaults(overrides, flag);
  if (!own || overrides.has("max_new_tokens"))
    longest_reply_ = default_params_.max_tokens.value_or(SIZE_MAX);

  const auto add_end_token = [&](TokenId id) {
    if (id >= 0 && std::cmp_less(id, vocabulary_size) && std::ranges::count(end_tokens_, id) == 0) {
      end_tokens_.push_back(id);
    }
  };
  if (tokenizer_ && tokenizer_->named_tokens().contains("eos_token")) {
    add_end_token(tokenizer_->find(tokenizer_->named_tokens().at("eos_token")).value_or(-1));
  }
  // The first configs of gpt-oss left this one out.
  if (tokenizer_ && tokenizer_->find(text::kHarmonyMarkers.front()))
    add_end_token(tokenizer_->find(text::kHarmonyCallEnd).value_or(-1));
  JsonFields declaring = config.has("eos_token_id") ? config : source.config;
  if (!declaring.has("eos_token_id")) declaring = models::text_config(source.config);
  std::ranges::for_each(declaring.list<TokenId>("eos_token_id"), add_end_token);
}

grammar::TokenTrie InputProcessor::make_token_trie(size_t vocabulary_size) const {
  std::vector<std::string_view> spellings(vocabulary_size);
  for (TokenId id = 0; std::cmp_less(id, vocabulary_size); ++id) {
    const std::string_view bytes = tokenizer().bytes_of(id);
    if (!tokenizer().is_special(id) || tokenizer().is_marker(bytes)) spellings[id] = bytes;
  }
  for (const TokenId id : end_tokens_) spellings[id] = {};
  return grammar::TokenTrie(spellings);
}

const text::Tokenizer& InputProcessor::tokenizer() const {
  if (!tokenizer_) reject("this model has no tokenizer, so it takes only token ids");
  return *tokenizer_;
}

const std::string& InputProcessor::tokenizer_info() const {
  tokenizer();  // It throws if there is none.
  return tokenizer_info_;
}

const text::ChatTemplate& InputProcessor::chat_template() const {
  if (!chat_template_) throw InputError(why_no_template_);
  return *chat_template_;
}

}  // namespace isoline::loading
