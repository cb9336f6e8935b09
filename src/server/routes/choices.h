#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/language.h"
#include "engine/request.h"
#include "server/requests.h"

namespace isoline::server {

// All of one reply, or the part of it that has not been streamed yet.
struct Choice {
  size_t index = 0;
  size_t text_offset = 0;  // In characters, of the first token here.
  bool is_first_part = true;
  std::string text;
  std::vector<TokenId> tokens;
  std::vector<engine::Logprobs> logprobs;
  std::vector<engine::Logprobs> prompt_logprobs;
  std::optional<engine::Finish> finish;

  void add(engine::Update update);
};

// Writes choices as /v1/completions or /v1/chat/completions gives them.
class ChoiceWriter {
 public:
  ChoiceWriter(const GenerationRequest& request, const engine::Language& language)
      : request_(request), language_(language) {}

  Json completion(const Choice& choice) const;
  Json chat_message(const Choice& choice) const;
  Json chat_delta(const Choice& choice) const;

  // Null unless they were asked for.
  Json prompt_logprobs(const Choice& choice) const;
  Json prompt_token_ids(const Choice& choice) const;

  // Empties a choice that has been streamed, ready for its next part.
  void move_past(Choice& choice) const;

 private:
  std::string label(TokenId token) const;
  Json completion_logprobs(const Choice& choice) const;
  Json chat_logprob(const engine::Logprob& entry) const;
  Json chat(const Choice& choice, const char* key, Json body) const;
  void add_ending(const Choice& choice, Json& json) const;

  const GenerationRequest& request_;
  const engine::Language& language_;
};

}  // namespace isoline::server
