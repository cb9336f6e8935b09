#include "api/errors.h"
#include "api/handlers/block_reply.h"
#include "api/handlers/handlers.h"
#include "api/requests/conversation.h"
#include "api/requests/messages_request.h"
#include "base/json.h"

namespace isoline::api {
namespace {

// The API has no place for arguments that are not an object, and an empty one could be run.
Json as_input(const std::string& arguments) {
  try {
    return JsonFields::parse(arguments, "").json();
  } catch (const InputError&) {
    return {{"INVALID_JSON", arguments}};
  }
}

class MessageReply final : public BlockReply {
 public:
  using BlockReply::BlockReply;

 private:
  Json usage_json() const {
    const Usage total = usage();
    return {{"input_tokens", total.prompt - total.cached},
            {"output_tokens", total.generated},
            {"cache_creation_input_tokens", 0},
            {"cache_read_input_tokens", total.cached}};
  }

  Json message() const {
    return {{"id", "msg_" + id()},      {"type", "message"},    {"role", "assistant"},
            {"content", content_},      {"model", model()},     {"stop_reason", nullptr},
            {"stop_sequence", nullptr}, {"usage", usage_json()}};
  }

  static Json to_json(const Block& block, bool is_whole) {
    if (block.kind == Kind::kContent) return {{"type", "text"}, {"text", block.text}};
    if (block.kind == Kind::kReasoning) {
      return {
          {"type", "thinking"}, {"thinking", block.text}, {"signature", is_whole ? block.id : ""}};
    }
    return {{"type", "tool_use"},
            {"id", "toolu_" + block.id},
            {"name", block.tool},
            {"input", is_whole ? as_input(block.text) : Json::object()}};
  }

  void emit_delta(const Block& block, const char* type, const char* key, const std::string& text) {
    emit({{"type", "content_block_delta"},
          {"index", block.index},
          {"delta", {{"type", type}, {key, text}}}});
  }

  void begin() override { emit({{"type", "message_start"}, {"message", message()}}); }

  void open(const Block& block) override {
    emit({{"type", "content_block_start"},
          {"index", block.index},
          {"content_block", to_json(block, false)}});
  }

  void extend(const Block& block, const std::string& text) override {
    if (block.kind == Kind::kContent) emit_delta(block, "text_delta", "text", text);
    if (block.kind == Kind::kReasoning) emit_delta(block, "thinking_delta", "thinking", text);
    if (block.kind == Kind::kArguments) emit_delta(block, "input_json_delta", "partial_json", text);
  }

  void close(const Block& block) override {
    if (block.kind == Kind::kReasoning) emit_delta(block, "signature_delta", "signature", block.id);
    emit({{"type", "content_block_stop"}, {"index", block.index}});
    content_.push_back(to_json(block, true));
  }

  void end(const Choice& choice) override {
    Json ending = {{"stop_reason", "max_tokens"}, {"stop_sequence", nullptr}};
    if (const auto* stop = std::get_if<std::string>(&choice.finish->detail)) {
      ending = {{"stop_reason", "stop_sequence"}, {"stop_sequence", *stop}};
    } else if (choice.stopped()) {
      ending["stop_reason"] = choice.calls() > 0 ? "tool_use" : "end_turn";
    }
    emit({{"type", "message_delta"}, {"delta", ending}, {"usage", usage_json()}});
    emit({{"type", "message_stop"}});
    if (request().stream) return;
    Json whole = message();
    whole.update(ending);
    responder().send(200, to_text(whole));
  }

  void fail(int status, const std::string& message) override {
    if (!request().stream) return responder().send(status, anthropic_error_body(status, message));
    responder().send_named_event("error", anthropic_error_body(status, message));
    responder().end_events();
  }

  Json content_ = Json::array();
};

}  // namespace

void create_message(const Call& call) {
  call.body.require<size_t>("max_tokens");
  const JsonFields chat(messages_as_chat(call.body), "");
  std::make_shared<MessageReply>(call, read_chat_completion(chat, call.service))->start();
}

void count_message_tokens(const Call& call) {
  const Conversation conversation({messages_as_chat(call.body), ""}, call.service);
  call.answer({{"input_tokens", all_tokens(conversation.prompt, call.service, false).size()}});
}

}  // namespace isoline::api
