#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/files.h"
#include "base/json_fields.h"
#include "text/jinja/template.h"

namespace isoline::text {

struct ChatInput {
  const Json* messages = nullptr;
  const Json* tools = nullptr;
  const Json* documents = nullptr;
  const Json* variables = nullptr;  // An object of further variables, such as enable_thinking.
  bool add_generation_prompt = true;
  bool continue_final_message = false;  // End the prompt inside the last message.
};

// Turns a conversation into a prompt, as transformers' apply_chat_template does.
class ChatTemplate {
 public:
  using Strings = std::map<std::string, std::string>;

  // `sources` holds a template called "default", and perhaps one called "tool_use".
  ChatTemplate(const Strings& sources, Strings named_tokens);

  // The templates that a checkpoint holds; none for a base model.
  static Strings find_sources(const Files& files);

  // Throws an InputError if the template refuses the conversation or fails on it.
  std::string render(const ChatInput& input) const;

  bool mentions(std::string_view text) const { return source_.find(text) != source_.npos; }

 private:
  std::string source_;  // Of all the templates.
  std::map<std::string, jinja::Template> templates_;
  Strings named_tokens_;
};

}  // namespace isoline::text
