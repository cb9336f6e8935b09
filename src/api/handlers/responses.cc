#include <ctime>

#include "api/errors.h"
#include "api/handlers/block_reply.h"
#include "api/handlers/handlers.h"
#include "api/requests/responses_request.h"
#include "api/requests/translation.h"
#include "base/json.h"
#include "base/memory.h"

namespace isoline::api {
namespace {

constexpr const char* kNeedsStore = "VLLM_ENABLE_RESPONSES_API_STORE=1";

ResponseStore::Entry stored(const Call& call, const std::string& id, const std::string& field) {
  if (auto entry = call.service.responses.find({call.tenant, id})) return *std::move(entry);
  const std::string hint = call.service.settings.store_responses
                               ? ""
                               : fmt::format("; storing them needs {}", kNeedsStore);
  throw StatusError(404, fmt::format("there is no response with the id '{:.80}'{}", id, hint),
                    field);
}

// All of a response that is known before it runs.
Json outline(const Call& call, const GenerationRequest& request) {
  Json response = {{"id", "resp_" + random_hex()},  // Without keys, it is all that guards it.
                   {"object", "response"},          {"created_at", std::time(nullptr)},
                   {"model", call.model},           {"status", "in_progress"},
                   {"output", Json::array()},       {"temperature", request.params.temperature},
                   {"top_p", request.params.top_p}, {"background", false},
                   {"parallel_tool_calls", true},   {"tool_choice", "auto"},
                   {"tools", Json::array()},        {"truncation", "disabled"}};
  for (const char* key :
       {"error", "incomplete_details", "instructions", "max_output_tokens", "metadata",
        "previous_response_id", "reasoning", "text", "usage", "user"}) {
    response[key] = nullptr;
  }
  copy_members(
      call.body,
      {"background", "parallel_tool_calls", "tool_choice", "tools", "truncation", "instructions",
       "max_output_tokens", "metadata", "previous_response_id", "reasoning", "text", "user"},
      response);
  return response;
}

class ResponseReply final : public BlockReply {
 public:
  ResponseReply(const Call& call, GenerationRequest wanted, Json items)
      : BlockReply(call, std::move(wanted)),
        response_(outline(call, request())),
        items_(std::move(items)),
        stores_(call.body.get("store", true) && service().settings.store_responses),
        background_(call.body.get("background", false)) {
    if (background_ && !stores_)
      call.body.reject("background", fmt::format("needs 'store', and {}", kNeedsStore));
    if (background_ && request().stream) call.body.reject("background", "cannot be streamed");
    // Half is left for the output.
    const size_t room = service().responses.capacity() / 2;
    if (stores_ && to_text(response_).size() + to_text(items_).size() > room) {
      call.body.reject("store", fmt::format("must be false for a conversation of more than {}",
                                            format_bytes(room)));
    }
  }

  void run() {
    if (!background_) return start();
    const std::string opening = to_text(response_);
    const auto cancel_later = [weak = weak_from_this(), this] {
      if (const auto self = weak.lock()) responder().post([self, this] { cancel(); });
    };
    service().responses.put(key(), {opening, to_text(items_), cancel_later});
    try {
      start(/*detached=*/true);
    } catch (...) {
      service().responses.erase(key());
      throw;
    }
    responder().send(200, opening);
  }

 private:
  ResponseStore::Key key() const { return {tenant(), response_["id"]}; }

  static std::string item_id(const Block& block) {
    return (block.kind == Kind::kContent ? "msg_"
                                         : (block.kind == Kind::kReasoning ? "rs_" : "fc_")) +
           block.id;
  }

  static Json part(const Block& block) {
    if (block.kind == Kind::kReasoning) return {{"type", "reasoning_text"}, {"text", block.text}};
    return {{"type", "output_text"},
            {"text", block.text},
            {"annotations", Json::array()},
            {"logprobs", Json::array()}};
  }

  static Json item(const Block& block, const char* status) {
    Json json = {{"id", item_id(block)}, {"status", status}};
    const Json content = block.text.empty() ? Json::array() : Json::array({part(block)});
    if (block.kind == Kind::kContent) {
      json.update({{"type", "message"}, {"role", "assistant"}, {"content", content}});
    } else if (block.kind == Kind::kReasoning) {
      json.update({{"type", "reasoning"}, {"summary", Json::array()}, {"content", content}});
    } else {
      json.update({{"type", "function_call"},
                   {"call_id", "call_" + block.id},
                   {"name", block.tool},
                   {"arguments", block.text}});
    }
    return json;
  }

  void announce(const std::string& type, Json fields) {
    if (!request().stream) return;
    fields.update({{"type", "response." + type}, {"sequence_number", events_++}});
    emit(fields);
  }

  void announce_inside(const Block& block, const std::string& type, Json fields) {
    fields.update({{"item_id", item_id(block)}, {"output_index", block.index}});
    if (block.kind != Kind::kArguments) fields["content_index"] = 0;
    if (type.starts_with("output_text")) fields["logprobs"] = Json::array();
    announce(type, std::move(fields));
  }

  static std::string channel(const Block& block) {
    if (block.kind == Kind::kArguments) return "function_call_arguments";
    return block.kind == Kind::kContent ? "output_text" : "reasoning_text";
  }

  static std::string part_event(const Block& block) {
    return block.kind == Kind::kContent ? "content_part" : "reasoning_part";
  }

  void begin() override {
    for (const char* type : {"created", "in_progress"}) announce(type, {{"response", response_}});
  }

  void open(const Block& block) override {
    announce("output_item.added",
             {{"output_index", block.index}, {"item", item(block, "in_progress")}});
    if (block.kind != Kind::kArguments)
      announce_inside(block, part_event(block) + ".added", {{"part", part(block)}});
  }

  void extend(const Block& block, const std::string& text) override {
    announce_inside(block, channel(block) + ".delta", {{"delta", text}});
  }

  void close(const Block& block) override {
    if (block.kind == Kind::kArguments) {
      announce_inside(block, channel(block) + ".done",
                      {{"name", block.tool}, {"arguments", block.text}});
    } else {
      announce_inside(block, channel(block) + ".done", {{"text", block.text}});
      announce_inside(block, part_event(block) + ".done", {{"part", part(block)}});
    }
    response_["output"].push_back(item(block, block.is_cut ? "incomplete" : "completed"));
    announce("output_item.done",
             {{"output_index", block.index}, {"item", response_["output"].back()}});
  }

  void end(const Choice& choice) override {
    const Usage total = usage();
    response_["usage"] = {
        {"input_tokens", total.prompt},
        {"input_tokens_details", {{"cached_tokens", total.cached}, {"cache_write_tokens", 0}}},
        {"output_tokens", total.generated},
        {"output_tokens_details", {{"reasoning_tokens", total.reasoning}}},
        {"total_tokens", total.prompt + total.generated}};
    if (!choice.stopped()) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    conclude(choice.stopped() ? "completed" : "incomplete");
    if (!request().stream && !background_) responder().send(200, to_text(response_));
  }

  void fail(int status, const std::string& message) override {
    if (!background_ && !responder().is_streaming())
      return responder().send(status, error_body(status, message));
    response_["error"] = {{"code", status == 400 ? "invalid_prompt" : "server_error"},
                          {"message", message}};
    conclude("failed");
    if (request().stream) responder().end_events();
  }

  void conclude(const char* status) {
    response_["status"] = status;
    if (stores_) {
      items_.insert(items_.end(), response_["output"].begin(), response_["output"].end());
      const ResponseStore::Entry entry{to_text(response_), to_text(items_)};
      if (background_) {
        service().responses.settle(key(), entry);
      } else {
        service().responses.put(key(), entry);
      }
    }
    announce(status, {{"response", response_}});
  }

  Json response_;
  Json items_;
  bool stores_;
  bool background_;
  size_t events_ = 0;
};

}  // namespace

void create_response(const Call& call) {
  Json items = input_items(call.body);
  if (const auto previous = call.body.get<std::string>("previous_response_id")) {
    const Json earlier = parse_json(stored(call, *previous, "previous_response_id").items,
                                    "the stored conversation");
    items.insert(items.begin(), earlier.begin(), earlier.end());
  }
  GenerationRequest request = read_translated(response_as_chat(call.body, items), call.service);
  std::make_shared<ResponseReply>(call, std::move(request), std::move(items))->run();
}

void get_response(const Call& call) {
  call.responder->send(200, stored(call, call.resource, "id").response);
}

void cancel_response(const Call& call) {
  ResponseStore::Entry entry = stored(call, call.resource, "id");
  const std::function<void()> cancel = std::exchange(entry.cancel, nullptr);
  entry.response =
      to_text(JsonFields::parse(entry.response, "").with("status", "cancelled").json());
  if (!call.service.responses.settle({call.tenant, call.resource}, entry)) {
    reject("only a response that is running in the background can be cancelled");
  }
  cancel();
  call.responder->send(200, entry.response);
}

void delete_response(const Call& call) {
  if (const auto cancel = stored(call, call.resource, "id").cancel) cancel();
  call.service.responses.erase({call.tenant, call.resource});
  call.answer({{"id", call.resource}, {"object", "response"}, {"deleted", true}});
}

}  // namespace isoline::api
