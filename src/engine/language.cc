#include "engine/language.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"

namespace isoline::engine {

namespace fs = std::filesystem;

Language::Language(const ModelSource& source, const Options& options) {
  const fs::path folder =
      options.tokenizer
          ? checkpoint::locate(*options.tokenizer, wanted_of(*options.tokenizer, options)).path
          : source.folder.path;
  if (fs::exists(folder / "tokenizer.json")) {
    tokenizer_ = std::make_unique<const text::Tokenizer>(folder);
    load_chat_template(folder, options);
  } else if (!options.dummy_weights || options.tokenizer) {
    fail("{} has no tokenizer.json; name a folder or model that has one with --tokenizer",
         folder.string());
  }
  load_generation_config(source, options);
}

void Language::load_chat_template(const fs::path& folder, const Options& options) {
  if (options.chat_template) {
    const std::string& given = *options.chat_template;
    const bool is_text = given.find_first_of("{}\n") != std::string::npos;
    chat_template_.emplace(
        text::ChatTemplate::Strings{{"default", is_text ? given : read_text_file(given)}},
        tokenizer_->named_tokens());
    return;
  }
  const text::ChatTemplate::Strings sources = text::ChatTemplate::find_sources(folder);
  try {
    if (!sources.empty()) chat_template_.emplace(sources, tokenizer_->named_tokens());
  } catch (const Error& error) {
    // Completions do not need it.
    why_no_template_ = fmt::format("this model's template is unusable: {}", error.what());
    log::warning("{}; chat requests will be refused", why_no_template_);
  }
}

void Language::load_generation_config(const ModelSource& source, const Options& options) {
  const size_t vocabulary_size = source.model.graph.vocabulary_size();
  const bool own = options.generation_config == "auto" || options.generation_config == "vllm";
  const fs::path path =
      (own ? source.folder.path : fs::path(options.generation_config)) / "generation_config.json";
  const JsonFields config = own ? JsonFields::read_if_present(path) : JsonFields::read(path);

  if (options.generation_config != "vllm") {
    default_params_.read_distribution(config);
    default_params_.max_tokens = config.get<size_t>("max_new_tokens");
    try {
      default_params_.validate(vocabulary_size, 0);
    } catch (const InputError& error) {
      fail("{}: {}", path.string(), error.what());
    }
  }

  const auto add_end_token = [&](TokenId id) {
    if (id >= 0 && std::cmp_less(id, vocabulary_size) && std::ranges::count(end_tokens_, id) == 0) {
      end_tokens_.push_back(id);
    }
  };
  if (tokenizer_ && tokenizer_->named_tokens().contains("eos_token")) {
    add_end_token(tokenizer_->find(tokenizer_->named_tokens().at("eos_token")).value_or(-1));
  }
  const JsonFields& declaring = config.has("eos_token_id") ? config : source.config;
  std::ranges::for_each(declaring.list<TokenId>("eos_token_id"), add_end_token);
}

const text::Tokenizer& Language::tokenizer() const {
  if (!tokenizer_) reject("this model has no tokenizer, so it takes only token ids");
  return *tokenizer_;
}

const text::ChatTemplate& Language::chat_template() const {
  if (!chat_template_) throw InputError(why_no_template_);
  return *chat_template_;
}

}  // namespace isoline::engine
