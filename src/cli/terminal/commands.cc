// isoline chat and isoline complete.

#include <unistd.h>

#include <iostream>

#include "base/environment.h"
#include "base/log.h"
#include "base/strings.h"
#include "cli/command.h"
#include "cli/signals.h"
#include "cli/terminal/conversation.h"
#include "config/compiled_flags.h"
#include "config/engine_flags.h"
#include "config/values.h"
#include "loading/executor/follower.h"
#include "text/unicode.h"

namespace isoline::cli {
namespace {

constexpr const char* kUsualUrl = "http://localhost:8000/v1";
constexpr const char* kChatHelp =
    "/image FILE, /video FILE  Add that to your next message\n"
    "/clear                    Start over\n";
constexpr const char* kCommonHelp =
    "/help                     Show this\n"
    "/exit, Ctrl-D             Leave\n"
    "Ctrl-C                    Cut a reply short\n";

// A model's text must not drive the terminal.
void print_as_text(std::string_view text) {
  for (const std::string_view character : text::split_characters(text)) {
    const char32_t code = text::first_character(character).code;
    const bool is_control =
        (code < ' ' && code != '\n' && code != '\t') || (code >= 0x7F && code < 0xA0);
    std::cout << (is_control ? "\uFFFD" : character);
  }
  std::cout.flush();
}

void print_answer(Conversation& conversation, const std::string& message) {
  const InterruptCatcher catcher;
  conversation.answer(message, [&](std::string_view text) {
    print_as_text(text);
    return !catcher.caught() && std::cout.good();
  });
  print_as_text("\n");
}

void attach_file(Conversation& conversation, std::string_view command, std::string_view name) {
  if (name.empty()) reject("{} needs the name of a file", command);
  std::string path(name);
  if (path.starts_with("~/")) path.replace(0, 1, environment({"HOME"}).value_or("~"));
  try {
    conversation.attach(command == "/image" ? media::MultiModalItem::Kind::kImage
                                            : media::MultiModalItem::Kind::kVideo,
                        path);
  } catch (const InputError& error) {
    reject("{} is refused: {}", name, error.what());
  }
}

class Terminal final : public Command {
 public:
  explicit Terminal(bool is_chat) : options_{.is_chat = is_chat} {}

  std::string name() const override { return options_.is_chat ? "chat" : "complete"; }
  std::string summary() const override {
    return options_.is_chat ? "Talk to a model, or to a running server, in the terminal"
                            : "Have a model, or a running server, continue each line that you type";
  }

  Flags flags() override {
    Flags own{
        {"--url", "URL",
         fmt::format("A server to call, in place of a MODEL (default: {})", kUsualUrl),
         [&](Text text) { url_ = text; }},
        {"--api-key", "KEY", "That server's key (default: VLLM_API_KEY)",
         [&](Text text) { api_key_ = text; }},
        {"--quick", "TEXT", "Answer this one message, and exit",
         [&](Text text) { only_message_ = text; }},
        {"--temperature", "T", "0 for the likeliest reply (default: the model's)",
         [&](Text text) {
           options_.temperature = config::parse_real(text);
           if (*options_.temperature < 0) reject("must be at least 0, not {}", text);
         }},
        {"--model-name", "NAME",
         "One of --lora-modules, or of the server's models (default: the base model)",
         [&](Text text) { options_.model_name = text; }},
        {"--max-tokens", "N", "Longest reply",
         [&](Text text) { options_.max_tokens = config::parse_size(text, 1, config::kMaxLength); }},
    };
    if (options_.is_chat)
      own.push_back({"--system-prompt", "TEXT", "The system message",
                     [&](Text text) { options_.system_prompt = text; }});
    engine_.max_num_seqs = 1;
    return config::join({config::engine_flags(engine_), own});
  }

  int run() override {
    std::unique_ptr<Conversation> conversation;
    if (engine_.model.empty()) {
      if (!only_message_) only_message_ = engine_.quantization;  // vLLM's -q is --quick.
      conversation = converse_remotely(
          url_.value_or(kUsualUrl), api_key_ ? api_key_ : environment({"VLLM_API_KEY"}), options_);
    } else {
      if (url_) throw UsageError("give a model to load or a --url to call, and not both");
      config::require_model(engine_);
      config::prepare_model(engine_, /*own_batch=*/true);
      if (loading::is_follower()) return follow_leader(engine_);
      conversation = converse_locally(engine_, options_);
    }
    if (only_message_) print_answer(*conversation, *only_message_);
    const int status = only_message_ ? 0 : read_lines(*conversation);
    if (!std::cout) fail("cannot write to standard output");
    return status;
  }

 private:
  int read_lines(Conversation& conversation) const {
    const bool interactive = ::isatty(STDIN_FILENO) != 0;
    if (interactive) std::cout << "/help lists the commands, and /exit or Ctrl-D leaves.\n";
    int status = 0;
    for (std::string line; std::cout;) {
      if (interactive) std::cout << "\n> " << std::flush;
      if (!std::getline(std::cin, line) || trim(line) == "/exit") break;
      try {
        obey(conversation, line);
      } catch (const InputError& error) {
        log::error("{}", error.what());
        if (!interactive) status = 1;
      }
    }
    return status;
  }

  void obey(Conversation& conversation, std::string_view line) const {
    const std::string_view typed = trim(line);
    const std::string_view word = typed.substr(0, typed.find(' '));
    if (typed == "/help") {
      std::cout << (options_.is_chat ? kChatHelp : "") << kCommonHelp;
    } else if (options_.is_chat && typed == "/clear") {
      conversation.start_over();
    } else if (options_.is_chat && (word == "/image" || word == "/video")) {
      attach_file(conversation, word, trim(trim(typed.substr(word.size())), "'\""));
    } else if (!typed.empty()) {
      print_answer(conversation, text::repair_utf8(trim(line, "\r")));
    }
  }

  loading::Options engine_;
  ConversationOptions options_;
  std::optional<std::string> url_;
  std::optional<std::string> api_key_;
  std::optional<std::string> only_message_;
};

}  // namespace

std::unique_ptr<Command> chat_command() { return std::make_unique<Terminal>(true); }
std::unique_ptr<Command> complete_command() { return std::make_unique<Terminal>(false); }

}  // namespace isoline::cli
