#pragma once

#include "server/reply.h"

namespace isoline::server {

// Writes choices as /v1/completions or /v1/chat/completions gives them.
class ChoiceWriter {
 public:
  ChoiceWriter(const GenerationRequest& request, const Service& service)
      : request_(request), language_(service.language()), role_(service.settings.response_role) {}

  // Moves the choice's text_offset past its tokens.
  Json completion(Choice& choice) const;
  Json chat_message(const Choice& choice) const;
  Json chat_opening(const Choice& choice) const;
  Json chat_delta(const Choice& choice) const;

  // Null unless they were asked for.
  Json prompt_logprobs(const Choice& choice) const;
  Json prompt_token_ids(const Choice& choice) const;

 private:
  std::string label(TokenId token) const;
  Json completion_logprobs(Choice& choice) const;
  Json chat_logprob(const engine::Logprob& entry) const;
  Json tool_calls(const Choice& choice) const;
  Json chat(const Choice& choice, const char* key, Json body) const;
  void add_ending(const Choice& choice, Json& json) const;

  const GenerationRequest& request_;
  const engine::Language& language_;
  const std::string& role_;
};

}  // namespace isoline::server
