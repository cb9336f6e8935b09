#include <unistd.h>

#include <iostream>

#include "base/environment.h"
#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "cli/command.h"
#include "cli/signals.h"
#include "config/compiled_flags.h"
#include "config/engine_flags.h"
#include "config/values.h"
#include "engine/multimodal/item_reader.h"
#include "engine/replicas/engine_group.h"
#include "engine/update_queue.h"
#include "loading/executor/follower.h"
#include "text/unicode.h"

namespace isoline::cli {
namespace {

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

class Chat final : public Command {
 public:
  std::string name() const override { return "chat"; }
  std::string summary() const override { return "Talk to a model in the terminal"; }

  Flags flags() override {
    const Flags own{
        {"--system-prompt", "TEXT", "The system message",
         [&](Text text) { system_prompt_ = text; }},
        {"--quick", "TEXT", "Answer this one message, and exit",
         [&](Text text) { only_message_ = text; }},
        {"--temperature", "T", "0 for the likeliest reply (default: the model's)",
         [&](Text text) {
           temperature_ = config::parse_real(text);
           if (*temperature_ < 0) reject("must be at least 0, not {}", text);
         }},
        {"--model-name", "NAME", "Talk to this one of --lora-modules (default: the base model)",
         [&](Text text) { adapter_name_ = text; }},
        {"--max-tokens", "N", "Longest reply",
         [&](Text text) { max_tokens_ = config::parse_size(text, 1, config::kMaxLength); }},
    };
    options_.max_num_seqs = 1;
    return config::join({config::engine_flags(options_), own});
  }

  int run() override {
    config::require_model(options_);
    config::prepare_model(options_);
    if (loading::is_follower()) return follow_leader(options_);
    engine::EngineGroup engine(options_);
    // Without a template, fail now rather than after a question.
    engine.model().input_processor().chat_template();
    if (adapter_name_ && !engine.adapters().find(*adapter_name_))
      fail("there is no adapter called '{}'", *adapter_name_);
    if (engine.model().source().pooling)
      fail("this model makes embeddings, and does not generate text");
    start_over(engine.model());
    int status = 0;
    if (only_message_) {
      answer(*only_message_, engine);
    } else {
      status = converse(engine);
    }
    if (!std::cout) fail("cannot write to standard output");
    return status;
  }

 private:
  int converse(engine::EngineGroup& engine) {
    const bool interactive = ::isatty(STDIN_FILENO) != 0;
    if (interactive) {
      if (engine.model().source().model.encoder) {
        std::cout << "/image FILE or /video FILE adds that to your next message.\n";
      }
      std::cout << "/clear starts over, /exit or Ctrl-D leaves, and Ctrl-C cuts a reply short.\n";
    }
    int status = 0;
    for (std::string line; std::cout;) {
      if (interactive) std::cout << "\n> " << std::flush;
      if (!std::getline(std::cin, line) || trim(line) == "/exit") break;
      try {
        if (trim(line) == "/clear") {
          start_over(engine.model());
        } else if (const std::string_view word = trim(line).substr(0, trim(line).find(' '));
                   word == "/image" || word == "/video") {
          attach(word.substr(1), trim(trim(trim(line).substr(word.size())), "'\""));
        } else if (!trim(line).empty()) {
          answer(text::repair_utf8(trim(line, "\r")), engine);
        }
      } catch (const InputError& error) {
        log::error("{}", error.what());
        if (!interactive) status = 1;
      }
    }
    return status;
  }

  // The file is read now, so that a bad one is refused before the message is typed.
  void attach(std::string_view kind, std::string_view name) {
    if (name.empty()) reject("/{} needs the name of a file", kind);
    std::string path(name);
    if (path.starts_with("~/")) path.replace(0, 1, environment({"HOME"}).value_or("~"));
    try {
      pending_->read(kind == "image" ? media::MultiModalItem::Kind::kImage
                                     : media::MultiModalItem::Kind::kVideo,
                     [&] { return media::read_media_file(path); });
    } catch (const InputError& error) {
      reject("{} is refused: {}", name, error.what());
    }
    attached_.push_back({{"type", kind}});
  }

  void start_over(const loading::ServedModel& model) {
    pending_ = items_.emplace(model);
    attached_ = Json::array();
    messages_ = Json::array();
    if (system_prompt_) messages_.push_back({{"role", "system"}, {"content", *system_prompt_}});
  }

  // The conversation is left as it was if the message is refused.
  void answer(const std::string& message, engine::EngineGroup& engine) {
    const loading::InputProcessor& input_processor = engine.model().input_processor();
    Json messages = messages_;
    const engine::ItemReader items = *std::exchange(pending_, items_);
    Json parts = std::exchange(attached_, Json::array());
    if (!parts.empty()) parts.push_back({{"type", "text"}, {"text", message}});
    messages.push_back({{"role", "user"}, {"content", parts.empty() ? Json(message) : parts}});
    Json escaped = Json::array();
    for (const Json& each : messages)
      escaped.push_back(input_processor.escape(each, each["role"] == "assistant"));
    const loading::MultiModalText prompt = input_processor.resolve(
        input_processor.chat_template().render({.messages = &escaped}), items.items());
    engine::Request request{input_processor.tokenizer().encode(prompt.text, false),
                            input_processor.default_params()};
    request.encoder_inputs = prompt.expand(request.prompt);
    request.params.temperature = temperature_.value_or(request.params.temperature);
    if (adapter_name_) request.adapter = engine.adapters().find(*adapter_name_);
    if (max_tokens_) request.params.max_tokens = max_tokens_;

    messages.push_back(
        {{"role", "assistant"}, {"content", print_reply(std::move(request), engine)}});
    messages_ = std::move(messages);
    pending_ = items_ = items;
  }

  static std::string print_reply(engine::Request request, engine::EngineGroup& engine) {
    const InterruptCatcher catcher;
    const Cancellation cancellation;
    engine::UpdateQueue updates;
    engine.submit(std::move(request), updates.listener(), cancellation);
    std::string reply;
    while (!catcher.caught() && std::cout) {
      const std::optional<engine::Update> update =
          updates.pop_within(std::chrono::milliseconds(50));
      if (!update) continue;
      if (update->finish) update->finish->throw_if_error();
      print_as_text(update->text);
      reply += update->text;
      if (update->finish) break;
    }
    cancellation.cancel();
    print_as_text("\n");
    return reply;
  }

  loading::Options options_;
  std::optional<std::string> system_prompt_;
  std::optional<std::string> only_message_;
  std::optional<std::string> adapter_name_;
  std::optional<double> temperature_;
  std::optional<size_t> max_tokens_;
  Json messages_;
  std::optional<engine::ItemReader> items_;    // Those of the messages,
  std::optional<engine::ItemReader> pending_;  // and with those attached to the next one.
  Json attached_;
};

}  // namespace

std::unique_ptr<Command> chat_command() { return std::make_unique<Chat>(); }

}  // namespace isoline::cli
