#include "api/handlers/handlers.h"
#include "api/requests/conversation.h"
#include "api/requests/fields.h"
#include "text/detokenizer.h"

namespace isoline::api {

void tokenize(const Call& call) {
  const JsonFields& body = call.body;
  const text::Tokenizer& tokenizer = call.service.input_processor().tokenizer();
  const bool is_chat = body.has("messages");
  const std::vector<TokenId> tokens =
      all_tokens(is_chat ? Conversation(with_chat_names(body), call.service).prompt
                         : loading::MultiModalText{body.require<std::string>("prompt")},
                 call.service, body.get("add_special_tokens", !is_chat));
  Json names;
  if (body.get("return_token_strs", false)) {
    names = Json::array();
    for (const TokenId token : tokens) names.push_back(tokenizer.name_of(token));
  }
  call.answer({{"count", tokens.size()},
               {"max_model_len", call.service.max_model_len()},
               {"tokens", tokens},
               {"token_strs", std::move(names)}});
}

void describe_tokenizer(const Call& call) {
  call.responder->send(200, call.service.input_processor().tokenizer_info());
}

void detokenize(const Call& call) {
  if (!call.body.has("tokens")) call.body.reject("tokens", "is missing");
  const auto tokens = call.body.list<TokenId>("tokens");
  if (const size_t limit = call.service.settings.max_tokenize_tokens; tokens.size() > limit)
    call.body.reject("tokens", fmt::format("lists more than the limit of {}", limit));
  const text::Tokenizer& tokenizer = call.service.input_processor().tokenizer();
  loading::check_token_ids(
      tokens, std::max(tokenizer.size(), call.service.engine.executor().vocabulary_size()),
      "tokens");
  call.answer({{"prompt", text::decode(tokenizer, tokens, false)}});
}

}  // namespace isoline::api
