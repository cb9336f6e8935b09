#include "api/handlers/handlers.h"
#include "api/requests/conversation.h"
#include "api/requests/fields.h"
#include "api/requests/token_requests.h"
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

void render_completion(const Call& call) {
  const GenerationRequest request = read_completion(call.body, call.service);
  // Each prompt gets a copy of the settings.
  Json rendered = Json::array({render_generate(call.body, request, 0, call)});
  if (request.prompts.size() * to_text(rendered[0]["sampling_params"]).size() > kMaxRequestValues)
    call.body.reject(
        "prompt",
        fmt::format("lists too many: their settings would take over {} bytes", kMaxRequestValues));
  for (size_t prompt = 1; prompt < request.prompts.size(); ++prompt)
    rendered.push_back(render_generate(call.body, request, prompt, call));
  call.answer(rendered);
}

void render_chat(const Call& call) {
  call.answer(render_generate(call.body, read_chat_completion(call.body, call.service), 0, call));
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
      tokens, std::max(tokenizer.size(), call.service.engine.model().vocabulary_size()), "tokens");
  call.answer({{"prompt", text::decode(tokenizer, tokens, false)}});
}

}  // namespace isoline::api
