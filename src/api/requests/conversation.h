#pragma once

#include "api/call.h"
#include "text/reply_parser.h"

namespace isoline::api {

// Messages, through the chat template.
struct Conversation {
  // Those of a request.
  Conversation(const JsonFields& body, const Service& service);
  // Each is a role and a text.
  Conversation(std::span<const std::pair<std::string, std::string>> turns, const Service& service);

  loading::MultiModalText prompt;
  // Where the prompt leaves the reply. With kIfOpened, the model has yet to say whether it thinks.
  text::Reasoning reasoning = text::Reasoning::kNone;
  const text::ReasoningFormat* markers = &text::kThinkTags;
  bool parses_reasoning = false;
  std::string last_own_text;  // The last message's, if it has the reply's role.
  // How the model writes calls. Null if the request has no tools, or nothing tells.
  const text::CallFormat* call_format = nullptr;
};

// With each encoder input's tokens, and whether or not the model has room for them.
std::vector<TokenId> all_tokens(const loading::MultiModalText& prompt, const Service& service,
                                bool add_special);

// Null for an empty list too.
const Json* find_objects(const JsonFields& body, const char* key);

}  // namespace isoline::api
