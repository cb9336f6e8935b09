#pragma once

#include <optional>
#include <string>

#include "text/chat_template.h"
#include "text/markers.h"
#include "text/tools/call_format.h"

namespace isoline::text {

// Finds out what a chat template can express, by rendering small conversations with it.
class TemplateProbe {
 public:
  // Both must outlive it.
  TemplateProbe(const ChatTemplate& chat_template, const Json& variables)
      : template_(chat_template), variables_(variables) {}

  bool takes_system_message() const;
  // Else it refuses them, drops them or moves them.
  bool keeps_late_system_messages() const;

  bool shows_tools(bool after_system_message) const;
  // Whether an assistant's message with this many calls is shown with them.
  bool shows_calls(size_t count) const;
  // Whether it shows calls only if their arguments are JSON text, and not an object.
  bool takes_arguments_as_text() const;
  // How it writes calls, or asks for them. Null if that is in no known format.
  const CallFormat* call_format() const;

  const ReasoningFormat& reasoning_format() const;

  // The nearest level of reasoning effort that it takes, and the higher of two that are as near.
  std::string nearest_effort(const std::string& effort) const;

 private:
  // Empty if the template refuses.
  std::string render(const Json& messages, bool with_tools = false,
                     const Json* variables = nullptr) const;
  std::string render_calls(size_t count, bool as_text) const;

  const ChatTemplate& template_;
  const Json& variables_;
};

}  // namespace isoline::text
