#include "server/choices.h"

#include <algorithm>
#include <unordered_set>

#include "base/json.h"
#include "text/unicode.h"

namespace isoline::server {
namespace {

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

}  // namespace

void Choice::add(engine::Update update) {
  text += update.text;
  if (update.token) tokens.push_back(*update.token);
  if (update.logprobs) logprobs.push_back(*std::move(update.logprobs));
  if (!update.prompt_logprobs.empty()) prompt_logprobs = std::move(update.prompt_logprobs);
  finish = std::move(update.finish);
}

void ChoiceWriter::move_past(Choice& choice) const {
  size_t offset = choice.text_offset;
  for (const TokenId token : choice.tokens) offset += text::count_characters(label(token));
  choice = {.index = choice.index, .text_offset = offset, .is_first_part = false};
}

std::string ChoiceWriter::label(TokenId token) const {
  if (request_.tokens_as_ids || !language_.has_tokenizer()) {
    return "token_id:" + std::to_string(token);
  }
  return text::repair_utf8(language_.tokenizer().bytes_of(token));
}

void ChoiceWriter::add_ending(const Choice& choice, Json& json) const {
  json["finish_reason"] = nullptr;
  json["stop_reason"] = nullptr;
  if (choice.finish) {
    json["finish_reason"] =
        choice.finish->reason == engine::Finish::Reason::kStop ? "stop" : "length";
    if (const auto* token = std::get_if<TokenId>(&choice.finish->detail)) {
      json["stop_reason"] = *token;
    }
    if (const auto* text = std::get_if<std::string>(&choice.finish->detail)) {
      json["stop_reason"] = *text;
    }
  }
  json["token_ids"] = request_.return_token_ids ? Json(choice.tokens) : Json();
}

Json ChoiceWriter::completion(const Choice& choice) const {
  Json json = {
      {"index", choice.index}, {"text", choice.text}, {"logprobs", completion_logprobs(choice)}};
  add_ending(choice, json);
  json["prompt_token_ids"] = prompt_token_ids(choice);
  if (!request_.stream) json["prompt_logprobs"] = prompt_logprobs(choice);
  return json;
}

Json ChoiceWriter::completion_logprobs(const Choice& choice) const {
  if (!request_.params.logprobs) return nullptr;
  Json::array_t offsets;
  Json::array_t values;
  Json::array_t labels;
  Json::array_t tops;
  size_t offset = choice.text_offset;
  for (const engine::Logprobs& position : choice.logprobs) {
    const std::string chosen = label(position.chosen.token);
    offsets.emplace_back(offset);
    offset += text::count_characters(chosen);
    values.emplace_back(reported(position.chosen.logprob));
    labels.emplace_back(chosen);

    Json& top = tops.emplace_back(Json::object());
    std::unordered_set<std::string> seen;  // Parts of different characters all read U+FFFD.
    for (const engine::Logprob& entry : entries_of(position)) {
      std::string name = label(entry.token);
      if (seen.insert(name).second) append_member(top, std::move(name), reported(entry.logprob));
    }
  }
  return {{"text_offset", std::move(offsets)},
          {"token_logprobs", std::move(values)},
          {"tokens", std::move(labels)},
          {"top_logprobs", std::move(tops)}};
}

Json ChoiceWriter::chat_message(const Choice& choice) const {
  return chat(choice, "message",
              {{"role", "assistant"},
               {"content", choice.text},
               {"refusal", nullptr},
               {"annotations", nullptr},
               {"audio", nullptr},
               {"function_call", nullptr},
               {"tool_calls", Json::array()},
               {"reasoning", nullptr}});
}

Json ChoiceWriter::chat_delta(const Choice& choice) const {
  if (!choice.tokens.empty()) return chat(choice, "delta", {{"content", choice.text}});
  return {{"index", choice.index},
          {"delta", {{"role", "assistant"}, {"content", ""}}},
          {"logprobs", nullptr},
          {"finish_reason", nullptr}};
}

Json ChoiceWriter::chat(const Choice& choice, const char* key, Json body) const {
  Json json = {{"index", choice.index}, {key, std::move(body)}};
  add_ending(choice, json);
  Json& logprobs = json["logprobs"];
  for (const engine::Logprobs& position : choice.logprobs) {
    Json entry = chat_logprob(position.chosen);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const engine::Logprob& other : position.top) top.push_back(chat_logprob(other));
    logprobs["content"].push_back(std::move(entry));
  }
  return json;
}

Json ChoiceWriter::chat_logprob(const engine::Logprob& entry) const {
  const std::string_view bytes = language_.tokenizer().bytes_of(entry.token);
  return {{"token", label(entry.token)},
          {"logprob", reported(entry.logprob)},
          {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

Json ChoiceWriter::prompt_logprobs(const Choice& choice) const {
  if (!request_.params.prompt_logprobs) return nullptr;
  Json positions = Json::array({nullptr});  // Nothing predicts the first token.
  for (const engine::Logprobs& position : choice.prompt_logprobs) {
    Json& entries = positions.emplace_back(Json::object());
    for (const engine::Logprob& entry : entries_of(position)) {
      append_member(entries, std::to_string(entry.token),
                    {{"logprob", reported(entry.logprob)},
                     {"rank", entry.rank},
                     {"decoded_token", label(entry.token)}});
    }
  }
  return positions;
}

Json ChoiceWriter::prompt_token_ids(const Choice& choice) const {
  if (!request_.return_token_ids || !choice.is_first_part) return nullptr;
  return request_.prompts[choice.index / request_.n];
}

}  // namespace isoline::server
