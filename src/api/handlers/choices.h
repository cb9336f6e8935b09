#pragma once

#include "api/reply.h"

namespace isoline::api {

// Appends an object without its closing brace, and the key of one more member.
void open_member(const Json& object, std::string_view key, std::string& out);

// Writes choices as /v1/completions or /v1/chat/completions gives them. It appends JSON text, since
// a tree of logprobs would take many times the memory.
class ChoiceWriter {
 public:
  ChoiceWriter(const GenerationRequest& request, const Service& service)
      : request_(request),
        input_processor_(service.input_processor()),
        role_(service.settings.response_role) {}

  // These keep the choice's place in its text, for its next part.
  void write_completion(Choice& choice, std::string& out) const;
  void write_chat_message(Choice& choice, std::string& out) const;
  void write_chat_opening(const Choice& choice, std::string& out) const;
  void write_chat_delta(Choice& choice, std::string& out) const;
  // For /inference/v1/generate.
  void write_tokens(Choice& choice, bool with_text, std::string& out) const;
  void skip(Choice& choice) const;

  // Null unless they were asked for.
  void write_prompt_logprobs(const Choice& choice, std::string& out) const;
  Json prompt_token_ids(const Choice& choice) const;

 private:
  std::string label(TokenId token, const std::string& unfinished) const;
  void move_past(TokenId token, std::string& unfinished) const;
  void write_completion_logprobs(Choice& choice, std::string& out) const;
  void write_chat_logprobs(Choice& choice, std::string& out) const;
  Json chat_logprob(const engine::Logprob& entry, const std::string& unfinished) const;
  Json tool_calls(const Choice& choice) const;
  void write_chat(Choice& choice, const char* key, Json body, std::string& out) const;
  void add_ending(const Choice& choice, Json& json) const;

  const GenerationRequest& request_;
  const loading::InputProcessor& input_processor_;
  const std::string& role_;
};

}  // namespace isoline::api
