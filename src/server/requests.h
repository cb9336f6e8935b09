#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/language.h"

// Reads the bodies of OpenAI's and vLLM's requests. Unknown fields are ignored, as vLLM ignores
// them; a known field that is not implemented is refused, never dropped.
namespace isoline::server {

inline constexpr size_t kMaxRequestValues = 2'000'000;  // Of JSON, in one body.
inline constexpr size_t kMaxChoices = 1024;             // Prompts times n.

// What to generate, and how to report it.
struct GenerationRequest {
  std::vector<std::vector<TokenId>> prompts;
  size_t n = 1;
  engine::SamplingParams params;

  std::optional<std::string> id;
  bool stream = false;
  bool final_usage = false;
  bool continuous_usage = false;
  bool return_token_ids = false;
  bool tokens_as_ids = false;

  size_t choices() const { return prompts.size() * n; }
  size_t prompt_tokens() const;  // Each prompt counts once.
};

GenerationRequest read_completion(const JsonFields& body, const engine::Language& language);
GenerationRequest read_chat_completion(const JsonFields& body, const engine::Language& language);

// The tokens of `messages`, through the chat template.
std::vector<TokenId> read_conversation(const JsonFields& body, const engine::Language& language);

}  // namespace isoline::server
