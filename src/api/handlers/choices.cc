#include "api/handlers/choices.h"

#include <algorithm>
#include <unordered_set>

#include "api/requests/tool_offer.h"
#include "base/json.h"
#include "text/unicode.h"

namespace isoline::api {
namespace {

using Kind = text::ReplyPart::Kind;

// A float widens to a double exactly, and a double is printed so that it reads back exactly.
double reported(float logprob) { return std::max(logprob, -9999.0F); }

// The chosen token, and then the likeliest others.
std::vector<engine::Logprob> entries_of(const engine::Logprobs& logprobs) {
  std::vector<engine::Logprob> entries{logprobs.chosen};
  std::ranges::copy_if(
      logprobs.top, std::back_inserter(entries),
      [&](const engine::Logprob& entry) { return entry.token != logprobs.chosen.token; });
  return entries;
}

// Appends an item to a list that is still open.
void write_item(const Json& item, std::string& out) {
  throw_if_cancelled();
  if (out.back() != '[') out += ',';
  out += to_text(item);
}

}  // namespace

void open_member(const Json& object, std::string_view key, std::string& out) {
  out += to_text(object);
  out.back() = ',';
  out += fmt::format("\"{}\":", key);
}

// A character that spans tokens belongs to the one that completes it.
std::string ChoiceWriter::label(TokenId token, const std::string& unfinished) const {
  if (request_.tokens_as_ids || !input_processor_.has_tokenizer()) {
    return "token_id:" + std::to_string(token);
  }
  const std::string bytes = unfinished + std::string(input_processor_.tokenizer().bytes_of(token));
  return text::repair_utf8(bytes.substr(0, bytes.size() - text::incomplete_suffix(bytes)));
}

void ChoiceWriter::move_past(TokenId token, std::string& unfinished) const {
  if (input_processor_.has_tokenizer()) unfinished += input_processor_.tokenizer().bytes_of(token);
  unfinished.erase(0, unfinished.size() - text::incomplete_suffix(unfinished));
}

void ChoiceWriter::add_ending(const Choice& choice, Json& json) const {
  json["finish_reason"] = nullptr;
  json["stop_reason"] = nullptr;
  if (choice.finish && choice.finish->reason == engine::Finish::Reason::kAbort) {
    json["finish_reason"] = "abort";
  } else if (choice.finish) {
    const bool chose_to_call = choice.calls() > 0 && !request_.names_tool;
    json["finish_reason"] = !choice.stopped() ? "length" : (chose_to_call ? "tool_calls" : "stop");
    if (const auto* token = std::get_if<TokenId>(&choice.finish->detail)) {
      json["stop_reason"] = *token;
    }
    if (const auto* text = std::get_if<std::string>(&choice.finish->detail)) {
      json["stop_reason"] = *text;
    }
  }
  json["token_ids"] = request_.return_token_ids ? Json(choice.tokens) : Json();
}

void ChoiceWriter::skip(Choice& choice) const {
  for (const TokenId token : choice.tokens) {
    choice.text_offset += text::count_characters(label(token, choice.unfinished_character));
    move_past(token, choice.unfinished_character);
  }
}

void ChoiceWriter::write_tokens(Choice& choice, bool with_text, std::string& out) const {
  Json json = {{"index", choice.index}};
  add_ending(choice, json);
  json["token_ids"] = choice.tokens;
  if (with_text) json["text"] = choice.text_of(Kind::kContent);
  open_member(json, "logprobs", out);
  if (with_text) return write_chat_logprobs(choice, out);
  out += choice.logprobs.empty() ? "null" : R"({"content":[)";
  const auto entry_of = [](const engine::Logprob& each) -> Json {
    return {{"token_id", each.token}, {"logprob", reported(each.logprob)}, {"rank", each.rank}};
  };
  for (const engine::Logprobs& position : choice.logprobs) {
    Json entry = entry_of(position.chosen);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const engine::Logprob& other : position.top) top.push_back(entry_of(other));
    write_item(entry, out);
  }
  out += choice.logprobs.empty() ? "}" : "]}}";
}

void ChoiceWriter::write_completion(Choice& choice, std::string& out) const {
  Json json = {{"index", choice.index}, {"text", choice.text_of(Kind::kContent)}};
  add_ending(choice, json);
  json["prompt_token_ids"] = prompt_token_ids(choice);
  open_member(json, "logprobs", out);
  write_completion_logprobs(choice, out);
  if (!request_.stream) write_prompt_logprobs(choice, out.append(R"(,"prompt_logprobs":)"));
  out += '}';
}

void ChoiceWriter::write_completion_logprobs(Choice& choice, std::string& out) const {
  out += request_.params.logprobs ? R"({"top_logprobs":[)" : "null";
  if (!request_.params.logprobs) return;
  Json::array_t offsets;
  Json::array_t values;
  Json::array_t labels;
  const auto add_token = [&](TokenId token, Json logprob) {
    const std::string chosen = label(token, choice.unfinished_character);
    move_past(token, choice.unfinished_character);
    offsets.emplace_back(choice.text_offset);
    choice.text_offset += text::count_characters(chosen);
    values.push_back(std::move(logprob));
    labels.emplace_back(chosen);
  };
  const auto add_position = [&](const engine::Logprobs& position) {
    Json top = Json::object();
    std::unordered_set<std::string> seen;  // Parts of different characters all read alike.
    for (const engine::Logprob& entry : entries_of(position)) {
      std::string name = label(entry.token, choice.unfinished_character);
      if (seen.insert(name).second) append_member(top, std::move(name), reported(entry.logprob));
    }
    write_item(top, out);
    add_token(position.chosen.token, reported(position.chosen.logprob));
  };
  if (!request_.echoes.empty() && choice.is_first_part) {
    add_token(request_.prompt_of(choice.index).front(), nullptr);
    write_item(nullptr, out);
    std::ranges::for_each(choice.prompt_logprobs, add_position);
  }
  std::ranges::for_each(choice.logprobs, add_position);
  out += fmt::format(R"(],"text_offset":{},"token_logprobs":{},"tokens":{}}})",
                     to_text(std::move(offsets)), to_text(std::move(values)),
                     to_text(std::move(labels)));
}

Json ChoiceWriter::tool_calls(const Choice& choice) const {
  Json calls = Json::array();
  size_t count = choice.earlier_calls;
  for (const auto& [kind, text] : choice.parts) {
    if (kind == Kind::kCall) {
      ++count;
      calls.push_back({{"id", "chatcmpl-tool-" + random_hex()},
                       {"type", "function"},
                       {"function", {{"name", text}, {"arguments", ""}}}});
    } else if (kind == Kind::kArguments) {
      if (calls.empty()) calls.push_back(Json::object());  // It began in an earlier part.
      calls.back()["function"]["arguments"] = text;
    } else {
      continue;
    }
    if (request_.stream || !request_.resumed.empty()) calls.back()["index"] = count - 1;
  }
  for (Json& call : calls) {
    const Json function = request_.custom_tools.empty() ? Json() : call["function"];
    if (function.is_null() || !request_.custom_tools.contains(function["name"])) continue;
    const Json custom = {{"name", function["name"]},
                         {"input", custom_input(function["arguments"])}};
    call = {{"id", call["id"]}, {"type", "custom"}, {"custom", custom}};
  }
  return calls;
}

void ChoiceWriter::write_chat_message(Choice& choice, std::string& out) const {
  const std::string content = choice.text_of(Kind::kContent);
  const std::string reasoning = choice.text_of(Kind::kReasoning);
  Json message = {{"role", role_},
                  {"content", content.empty() && !choice.parts.empty() ? Json() : Json(content)},
                  {"refusal", nullptr},
                  {"annotations", nullptr},
                  {"audio", nullptr},
                  {"function_call", nullptr},
                  {"reasoning", reasoning.empty() ? Json() : Json(reasoning)}};
  // Agents ask whether the member is there, so an empty list would keep them looping.
  if (Json calls = tool_calls(choice); !calls.empty()) message["tool_calls"] = std::move(calls);
  write_chat(choice, "message", std::move(message), out);
}

void ChoiceWriter::write_chat_opening(const Choice& choice, std::string& out) const {
  out += to_text({{"index", choice.index},
                  {"delta", {{"role", role_}, {"content", ""}}},
                  {"logprobs", nullptr},
                  {"finish_reason", nullptr}});
}

void ChoiceWriter::write_chat_delta(Choice& choice, std::string& out) const {
  Json delta = Json::object();
  if (const std::string text = choice.text_of(Kind::kReasoning); !text.empty())
    delta["reasoning"] = text;
  if (Json calls = tool_calls(choice); !calls.empty()) delta["tool_calls"] = std::move(calls);
  if (const std::string text = choice.text_of(Kind::kContent); !text.empty() || delta.empty())
    delta["content"] = text;
  write_chat(choice, "delta", std::move(delta), out);
}

void ChoiceWriter::write_chat(Choice& choice, const char* key, Json body, std::string& out) const {
  Json json = {{"index", choice.index}, {key, std::move(body)}};
  add_ending(choice, json);
  open_member(json, "logprobs", out);
  write_chat_logprobs(choice, out);
}

// It closes the choice.
void ChoiceWriter::write_chat_logprobs(Choice& choice, std::string& out) const {
  out += choice.logprobs.empty() ? "null" : R"({"content":[)";
  for (const engine::Logprobs& position : choice.logprobs) {
    Json entry = chat_logprob(position.chosen, choice.unfinished_character);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const engine::Logprob& other : position.top)
      top.push_back(chat_logprob(other, choice.unfinished_character));
    move_past(position.chosen.token, choice.unfinished_character);
    write_item(entry, out);
  }
  out += choice.logprobs.empty() ? "}" : "]}}";
}

Json ChoiceWriter::chat_logprob(const engine::Logprob& entry, const std::string& unfinished) const {
  const std::string_view bytes = input_processor_.tokenizer().bytes_of(entry.token);
  return {{"token", label(entry.token, unfinished)},
          {"logprob", reported(entry.logprob)},
          {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

void ChoiceWriter::write_prompt_logprobs(const Choice& choice, std::string& out) const {
  out += request_.params.prompt_logprobs ? "[null" : "null";  // Nothing predicts the first token.
  if (!request_.params.prompt_logprobs) return;
  std::string unfinished;
  move_past(request_.prompt_of(choice.index).front(), unfinished);
  for (const engine::Logprobs& position : choice.prompt_logprobs) {
    Json entries = Json::object();
    for (const engine::Logprob& entry : entries_of(position)) {
      append_member(entries, std::to_string(entry.token),
                    {{"logprob", reported(entry.logprob)},
                     {"rank", entry.rank},
                     {"decoded_token", label(entry.token, unfinished)}});
    }
    write_item(entries, out);
    move_past(position.chosen.token, unfinished);
  }
  out += ']';
}

Json ChoiceWriter::prompt_token_ids(const Choice& choice) const {
  if (!request_.return_token_ids || !choice.is_first_part) return nullptr;
  return request_.prompt_of(choice.index);
}

}  // namespace isoline::api
