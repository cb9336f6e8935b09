#include <ctime>

#include "api/errors.h"
#include "api/handlers/block_reply.h"
#include "api/handlers/handlers.h"
#include "api/handlers/response_items.h"
#include "api/requests/conversation.h"
#include "api/requests/responses_request.h"
#include "api/requests/token_requests.h"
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

// An item's id is KIND_RESPONSE_INDEX, so that a reference to it leads to its stored response.
Json referenced_item(const Call& call, const std::string& id,
                     std::map<std::string, Json>& outputs) {
  const std::vector<std::string_view> parts = split(id, "_");
  const std::string response = parts.size() == 3 ? fmt::format("resp_{}", parts[1]) : id;
  if (!outputs.contains(response)) {
    outputs[response] =
        parse_json(stored(call, response, "input").response, "the stored response")["output"];
  }
  for (const Json& item : outputs[response]) {
    if (item["id"] == id) return item;
  }
  throw StatusError(404, fmt::format("there is no item with the id '{:.80}'", id), "input");
}

// With those of the previous response.
Json all_items(const Call& call) {
  Json items = input_items(call.body);
  std::map<std::string, Json> outputs;
  std::set<std::string> referenced;
  for (Json& item : items) {
    if (!item.is_object() || !item.value("id", Json()).is_string()) continue;
    const Json type = item.value("type", Json());
    if (type != "item_reference" && (!type.is_null() || item.contains("role"))) continue;
    // Else a small body could stand for any amount of text.
    if (!referenced.insert(item["id"]).second) call.body.reject("input", "refers to an item twice");
    item = referenced_item(call, item["id"], outputs);
  }
  if (const auto previous = call.body.get<std::string>("previous_response_id")) {
    const Json earlier = parse_json(stored(call, *previous, "previous_response_id").items,
                                    "the stored conversation");
    items.insert(items.begin(), earlier.begin(), earlier.end());
  }
  return items;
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
  ResponseReply(const Call& call, GenerationRequest wanted, Json items, ResponsesTools tools)
      : BlockReply(call, std::move(wanted)),
        response_(outline(call, request())),
        items_(std::move(items)),
        tools_(std::move(tools)),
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

  std::string item_id(const Block& block) const {
    const char* kind =
        block.kind == Kind::kContent ? "msg" : (block.kind == Kind::kReasoning ? "rs" : "fc");
    return fmt::format("{}{}_{}", kind, key().second.substr(key().second.find('_')), block.index);
  }

  static Json part(const Block& block) {
    if (block.kind == Kind::kReasoning) return {{"type", "reasoning_text"}, {"text", block.text}};
    return {{"type", "output_text"},
            {"text", block.text},
            {"annotations", Json::array()},
            {"logprobs", Json::array()}};
  }

  std::optional<Json> item(const Block& block, const char* status) const {
    Json json = {{"id", item_id(block)}, {"status", status}};
    const Json content = block.text.empty() ? Json::array() : Json::array({part(block)});
    if (block.kind == Kind::kContent) {
      json.update({{"type", "message"}, {"role", "assistant"}, {"content", content}});
    } else if (block.kind == Kind::kReasoning) {
      json.update({{"type", "reasoning"}, {"summary", Json::array()}, {"content", content}});
    } else if (const auto call =
                   call_item(tools_.find(block.tool), "call_" + block.id, block.text)) {
      json.update(*call);
    } else {
      return std::nullopt;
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

  // Empty for a tool whose calls have no events of their own.
  std::string channel(const Block& block) const {
    if (block.kind != Kind::kArguments)
      return block.kind == Kind::kContent ? "output_text" : "reasoning_text";
    const std::string type = tools_.find(block.tool).type;
    if (type == "function") return "function_call_arguments";
    return type == "custom" ? "custom_tool_call_input" : "";
  }

  void admit() override {
    for (const char* type : {"created", "in_progress"}) announce(type, {{"response", response_}});
  }

  // Codex gives up on a stream that has only comments.
  void break_silence() override { announce("in_progress", {{"response", response_}}); }

  void announce_item(const Block& block, const char* type, const Json& json) {
    announce(type, {{"output_index", block.index}, {"item", json}});
  }

  void open(const Block& block) override {
    if (channel(block).empty()) return;
    announce_item(block, "output_item.added", *item(block, "in_progress"));
    if (block.kind != Kind::kArguments)
      announce_inside(block, "content_part.added", {{"part", part(block)}});
  }

  void extend(const Block& block, const std::string& text) override {
    const std::string name = channel(block);
    if (!name.empty() && name != "custom_tool_call_input")
      announce_inside(block, name + ".delta", {{"delta", text}});
  }

  void close(const Block& block) override {
    const std::string name = channel(block);
    const std::optional<Json> whole =
        item(block, block.is_cut && !name.empty() ? "incomplete" : "completed");
    if (!whole) return;
    if (name.empty()) {
      announce_item(block, "output_item.added", *item(block, "in_progress"));
    } else if (whole->contains("input")) {
      announce_inside(block, name + ".delta", {{"delta", (*whole)["input"]}});
      announce_inside(block, name + ".done", {{"input", (*whole)["input"]}});
    } else if (block.kind == Kind::kArguments) {
      announce_inside(block, name + ".done",
                      {{"name", (*whole)["name"]}, {"arguments", block.text}});
    } else {
      announce_inside(block, name + ".done", {{"text", block.text}});
      announce_inside(block, "content_part.done", {{"part", part(block)}});
    }
    response_["output"].push_back(*whole);
    announce_item(block, "output_item.done", *whole);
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
    if (!background_ && !request().stream)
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
  ResponsesTools tools_;
  bool stores_;
  bool background_;
  size_t events_ = 0;
};

}  // namespace

void create_response(const Call& call) {
  Json items = all_items(call);
  ResponsesTools tools;
  GenerationRequest request =
      read_chat_completion({response_as_chat(call.body, items, tools), ""}, call.service);
  std::make_shared<ResponseReply>(call, std::move(request), std::move(items), std::move(tools))
      ->run();
}

void count_response_tokens(const Call& call) {
  ResponsesTools tools;
  const Conversation conversation({response_as_chat(call.body, all_items(call), tools), ""},
                                  call.service);
  call.answer({{"object", "response.input_tokens"},
               {"input_tokens", all_tokens(conversation.prompt, call.service, false).size()}});
}

void render_response(const Call& call) {
  ResponsesTools tools;
  const JsonFields chat(response_as_chat(call.body, all_items(call), tools), "");
  call.answer(render_generate(chat, read_chat_completion(chat, call.service), 0, call));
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
