#include "base/json.h"
#include "cli/terminal/conversation.h"
#include "engine/multimodal/item_reader.h"
#include "engine/replicas/engine_group.h"
#include "engine/update_queue.h"

namespace isoline::cli {
namespace {

class LocalConversation final : public Conversation {
 public:
  LocalConversation(const loading::Options& engine, ConversationOptions options)
      : options_(std::move(options)), engine_(engine) {
    if (engine_.model().source().pooling)
      fail("this model makes embeddings, and does not generate text");
    // Without a template, fail now rather than after a question.
    if (options_.is_chat) engine_.model().input_processor().chat_template();
    if (options_.model_name && !engine_.adapters().find(*options_.model_name))
      fail("there is no adapter called '{}'", *options_.model_name);
    start_over();
  }

  void start_over() override {
    pending_ = items_.emplace(engine_.model());
    attached_ = Json::array();
    messages_ = Json::array();
    if (options_.system_prompt)
      messages_.push_back({{"role", "system"}, {"content", *options_.system_prompt}});
  }

  void attach(media::MultiModalItem::Kind kind, const std::string& path) override {
    pending_->read(kind, [&] { return media::read_media_file(path); });
    attached_.push_back(
        {{"type", kind == media::MultiModalItem::Kind::kImage ? "image" : "video"}});
  }

  void answer(const std::string& message, const OnText& on_text) override {
    const loading::InputProcessor& input_processor = engine_.model().input_processor();
    if (!options_.is_chat) {
      generate({input_processor.tokenizer().encode(message, true)}, on_text);
      return;
    }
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
    engine::Request request{input_processor.tokenizer().encode(prompt.text, false)};
    request.encoder_inputs = prompt.expand(request.prompt);
    const std::string reply = generate(std::move(request), on_text);
    messages.push_back({{"role", "assistant"}, {"content", reply}});
    messages_ = std::move(messages);
    pending_ = items_ = items;
  }

 private:
  std::string generate(engine::Request request, const OnText& on_text) {
    request.params = engine_.model().input_processor().default_params();
    request.params.temperature = options_.temperature.value_or(request.params.temperature);
    if (options_.max_tokens) request.params.max_tokens = options_.max_tokens;
    if (options_.model_name) request.adapter = engine_.adapters().find(*options_.model_name);
    const Cancellation cancellation;
    engine::UpdateQueue updates;
    engine_.submit(std::move(request), updates.listener(), cancellation);
    std::string reply;
    for (bool goes_on = true; goes_on;) {
      const engine::Update update =
          updates.pop_within(std::chrono::milliseconds(50)).value_or(engine::Update());
      if (update.finish) update.finish->throw_if_error();
      reply += update.text;
      goes_on = on_text(update.text) && !update.finish;
    }
    cancellation.cancel();
    return reply;
  }

  ConversationOptions options_;
  engine::EngineGroup engine_;
  Json messages_;
  std::optional<engine::ItemReader> items_;    // Those of the messages,
  std::optional<engine::ItemReader> pending_;  // and with those attached to the next one.
  Json attached_;
};

}  // namespace

std::unique_ptr<Conversation> converse_locally(const loading::Options& engine,
                                               ConversationOptions options) {
  return std::make_unique<LocalConversation>(engine, std::move(options));
}

}  // namespace isoline::cli
