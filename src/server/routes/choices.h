#pragma once

#include "server/reply.h"

namespace isoline::server {

// Writes choices as /v1/completions or /v1/chat/completions gives them.
class ChoiceWriter {
 public:
  ChoiceWriter(const GenerationRequest& request, const Service& service)
      : request_(request), language_(service.language()), role_(service.settings.response_role) {}

  // These keep the choice's place in its text, for its next part.
  Json completion(Choice& choice) const;
  Json chat_message(Choice& choice) const;
  Json chat_opening(const Choice& choice) const;
  Json chat_delta(Choice& choice) const;

  // Null unless they were asked for.
  Json prompt_logprobs(const Choice& choice) const;
  Json prompt_token_ids(const Choice& choice) const;

 private:
  std::string label(TokenId token, const std::string& unfinished) const;
  void move_past(TokenId token, std::string& unfinished) const;
  Json completion_logprobs(Choice& choice) const;
  Json chat_logprob(const engine::Logprob& entry, const std::string& unfinished) const;
  Json tool_calls(const Choice& choice) const;
  Json chat(Choice& choice, const char* key, Json body) const;
  void add_ending(const Choice& choice, Json& json) const;

  const GenerationRequest& request_;
  const engine::Language& language_;
  const std::string& role_;
};

}  // namespace isoline::server
