#include <ctime>

#include "api/errors.h"
#include "api/handlers/choices.h"
#include "api/handlers/handlers.h"
#include "api/requests/token_requests.h"
#include "base/json.h"

namespace isoline::api {
namespace {

// The last two are /inference/v1/generate's modes.
enum class Shape : uint8_t { kCompletion, kChat, kTokens, kTokensAndText };

class CompletionReply final : public Reply {
 public:
  CompletionReply(const Call& call, GenerationRequest wanted, Shape shape)
      : Reply(call, std::move(wanted)), shape_(shape), writer_(request(), service()) {}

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
    Json json = shape_ > Shape::kChat
                    ? Json{{"request_id", id()},
                           {"output_mode", shape_ == Shape::kTokens ? "tokens" : "text"}}
                    : Json{{"id", (chat_ ? "chatcmpl-" : "cmpl-") + id()},
                           {"object", chat_ ? chat_object : "text_completion"}};
    json["created"] = created_;
    json["model"] = model();
    const std::optional<std::string> identity = fingerprint();
    json["system_fingerprint"] = identity ? Json(*identity) : Json();
    if (drawn_seed()) json["seed"] = *drawn_seed();
    return json;
  }

  void write_choice(Choice& choice, std::string& out) const {
    if (shape_ == Shape::kCompletion) return writer_.write_completion(choice, out);
    if (!chat_) return writer_.write_tokens(choice, shape_ == Shape::kTokensAndText, out);
    request().stream ? writer_.write_chat_delta(choice, out)
                     : writer_.write_chat_message(choice, out);
  }

  void skip(Choice& choice) override { writer_.skip(choice); }
  bool has_abort_reason() const override { return true; }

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
    std::string text =
        open_chunk(so_far, shape_ > Shape::kChat ? writer_.prompt_token_ids(choice) : Json());
    write_choice(choice, text);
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
    if (request().hands_over)
      body["kv_transfer_params"] = {{"do_remote_prefill", true}, {"do_remote_decode", false}};
    body["usage"] = to_json(usage());
    if (shape_ != Shape::kCompletion)
      body["prompt_token_ids"] = writer_.prompt_token_ids(choices().front());
    std::string text;
    open_member(body, "choices", text);
    for (Choice& choice : choices()) {
      text += choice.index == 0 ? '[' : ',';
      write_choice(choice, text);
    }
    text += ']';
    if (shape_ != Shape::kCompletion)
      writer_.write_prompt_logprobs(choices().front(), text.append(R"(,"prompt_logprobs":)"));
    text += '}';
    responder().send(200, std::move(text));
  }

  Shape shape_;
  bool chat_ = shape_ == Shape::kChat;
  std::time_t created_ = std::time(nullptr);
  ChoiceWriter writer_;
};

}  // namespace

void complete(const Call& call) {
  std::make_shared<CompletionReply>(call, read_completion(call.body, call.service),
                                    Shape::kCompletion)
      ->start();
}

void chat(const Call& call) {
  GenerationRequest request = read_chat_completion(call.body, call.service);
  if (request.stream && !request.custom_tools.empty())
    call.body.reject("stream", "has no chunk for a custom tool's call; use /v1/responses");
  if (!request.resumed.empty() && !request.custom_tools.empty())
    call.body.reject("resume_token_ids", "cannot be combined with custom tools");
  std::make_shared<CompletionReply>(call, std::move(request), Shape::kChat)->start();
}

void generate(const Call& call) {
  const auto mode = call.body.get<std::string>("output_mode", "tokens");
  if (mode != "tokens" && mode != "text") call.body.reject("output_mode", "must be tokens or text");
  if (mode == "text") call.service.input_processor().tokenizer();  // Refuses if there is none.
  std::make_shared<CompletionReply>(call, read_generate(call.body, call.service),
                                    mode == "text" ? Shape::kTokensAndText : Shape::kTokens)
      ->start();
}

}  // namespace isoline::api
