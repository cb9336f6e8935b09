#include <ctime>

#include "api/errors.h"
#include "api/handlers/choices.h"
#include "api/handlers/handlers.h"
#include "base/json.h"

namespace isoline::api {
namespace {

class CompletionReply final : public Reply {
 public:
  CompletionReply(const Call& call, GenerationRequest wanted, bool chat)
      : Reply(call, std::move(wanted)), chat_(chat), writer_(request(), service()) {}

 private:
  Json to_json(const Usage& usage) const {
    Json json = {{"prompt_tokens", usage.prompt},
                 {"total_tokens", usage.prompt + usage.generated},
                 {"completion_tokens", usage.generated},
                 {"prompt_tokens_details", {{"cached_tokens", usage.cached}}}};
    if (chat_ &&
        (service().settings.reasoning_parser != nullptr || request().format.markers->is_mandatory))
      json["completion_tokens_details"] = {{"reasoning_tokens", usage.reasoning}};
    return json;
  }

  Json envelope() const {
    const char* chat_object = request().stream ? "chat.completion.chunk" : "chat.completion";
    return {{"id", (chat_ ? "chatcmpl-" : "cmpl-") + id()},
            {"object", chat_ ? chat_object : "text_completion"},
            {"created", created_},
            {"model", model()},
            {"system_fingerprint", fingerprint_ ? Json(*fingerprint_) : Json()}};
  }

  // All but the chunk's one choice.
  std::string open_chunk(const Usage& so_far, Json prompt_token_ids = {}) const {
    Json chunk = envelope();
    if (!prompt_token_ids.is_null()) chunk["prompt_token_ids"] = std::move(prompt_token_ids);
    if (request().continuous_usage) chunk["usage"] = to_json(so_far);
    std::string text;
    open_member(chunk, "choices", text);
    return text + '[';
  }

  void stream(Choice& choice) override {
    const Usage so_far = usage_of(choice.index);
    if (chat_ && choice.is_first_part) {
      std::string text =
          open_chunk({so_far.prompt, so_far.cached}, writer_.prompt_token_ids(choice));
      writer_.write_chat_opening(choice, text);
      responder().send_event(std::move(text) + "]}");
    }
    std::string text = open_chunk(so_far);
    chat_ ? writer_.write_chat_delta(choice, text) : writer_.write_completion(choice, text);
    responder().send_event(std::move(text) + "]}");
  }

  void finish() override { request().stream ? end_stream() : send_whole(); }

  void fail(int status, const std::string& message) override {
    if (!request().stream) return responder().send(status, error_body(status, message));
    responder().send_event(error_body(status, message));
    end_stream();
  }

  void end_stream() {
    if (request().final_usage) {
      Json chunk = envelope();
      chunk["choices"] = Json::array();
      chunk["usage"] = to_json(usage());
      responder().send_event(to_text(chunk));
    }
    responder().send_event("[DONE]");
    responder().end_events();
  }

  void send_whole() {
    Json body = envelope();
    for (const char* unused : {"service_tier", "kv_transfer_params"}) body[unused] = nullptr;
    body["usage"] = to_json(usage());
    if (chat_) body["prompt_token_ids"] = writer_.prompt_token_ids(choices().front());
    std::string text;
    open_member(body, "choices", text);
    for (Choice& choice : choices()) {
      text += choice.index == 0 ? '[' : ',';
      chat_ ? writer_.write_chat_message(choice, text) : writer_.write_completion(choice, text);
    }
    text += ']';
    if (chat_)
      writer_.write_prompt_logprobs(choices().front(), text.append(R"(,"prompt_logprobs":)"));
    text += '}';
    responder().send(200, std::move(text));
  }

  bool chat_;
  std::time_t created_ = std::time(nullptr);
  std::optional<std::string> fingerprint_ = fingerprint();
  ChoiceWriter writer_;
};

}  // namespace

void complete(const Call& call) {
  std::make_shared<CompletionReply>(call, read_completion(call.body, call.service), false)->start();
}

void chat(const Call& call) {
  GenerationRequest request = read_chat_completion(call.body, call.service);
  if (request.stream && !request.custom_tools.empty())
    call.body.reject("stream", "has no chunk for a custom tool's call; use /v1/responses");
  std::make_shared<CompletionReply>(call, std::move(request), true)->start();
}

}  // namespace isoline::api
