#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "loading/options.h"
#include "media/processor.h"

namespace isoline::cli {

struct ConversationOptions {
  bool is_chat = true;  // Else each message is a prompt of its own, without a template.
  std::optional<std::string> system_prompt;
  std::optional<std::string> model_name;
  std::optional<double> temperature;
  std::optional<size_t> max_tokens;
};

// The model that a terminal talks to. A call that throws an InputError leaves the conversation as
// it was, but for its attachments.
class Conversation {
 public:
  // Is given each piece of a reply, and now and then nothing. Returns false to cut the reply short.
  using OnText = std::function<bool(std::string_view)>;

  Conversation() = default;
  Conversation(const Conversation&) = delete;
  Conversation& operator=(const Conversation&) = delete;
  virtual ~Conversation() = default;

  virtual void start_over() = 0;
  // To the next message. The file is read now, so that a bad one is refused before that is typed.
  virtual void attach(media::MultiModalItem::Kind kind, const std::string& path) = 0;
  virtual void answer(const std::string& message, const OnText& on_text) = 0;
};

// Loads the model.
std::unique_ptr<Conversation> converse_locally(const loading::Options& engine,
                                               ConversationOptions options);
// With any server of OpenAI's API.
std::unique_ptr<Conversation> converse_remotely(const std::string& url,
                                                const std::optional<std::string>& api_key,
                                                ConversationOptions options);

}  // namespace isoline::cli
