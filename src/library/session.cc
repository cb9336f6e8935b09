#include "library/session.h"

#include <malloc.h>

#include "api/requests/conversation.h"
#include "api/requests/media_parts.h"
#include "api/requests/pooling_inputs.h"
#include "api/requests/prompts.h"
#include "base/json.h"
#include "config/compiled_flags.h"

namespace isoline::library {

Session::Session(config::ServeOptions options) {
  // The caller is no stranger, and may queue as much as it likes.
  loading::Options& own = options.engine;
  own.max_num_queued_reqs = own.max_num_queued_reqs.value_or(SIZE_MAX);
  own.max_num_queued_tokens = own.max_num_queued_tokens.value_or(SIZE_MAX);
  own.parallel.ignores_launcher = true;
  options.api.trust_request_chat_template = true;
  options.settle();
  own.wants_fingerprint = false;
  config::prepare_model(own);
  engine_ = std::make_unique<engine::EngineGroup>(own);
  service_ = std::make_unique<api::Service>(*engine_, options.api);
}

Session::~Session() {
  engine_.reset();
  service_.reset();
  ::malloc_trim(0);  // Else the C library would keep what loading took.
}

void Session::provide_adapter(const std::string& name, const std::string& path, bool replace) {
  const std::lock_guard lock(adapters_mutex_);
  const engine::AdapterPtr known = engine_->adapters().find(name);
  if (path.empty() && !known) reject("there is no adapter called '{}', and it has no path", name);
  if (path.empty() || (known && known->source.path == path && !replace)) return;
  std::error_code unreadable;
  if (known && !replace) {
    if (std::filesystem::equivalent(known->source.path, path, unreadable)) return;
    reject("the adapter '{}' is {}, not {}; set load_inplace to replace it", name,
           known->source.path, path);
  }
  if (!model().options().lora.enabled) reject("adapters need enable_lora=True");
  if (name.empty() || name.size() > loading::kMaxAdapterNameBytes) {
    reject("an adapter needs a name of 1 to {} bytes", loading::kMaxAdapterNameBytes);
  }
  engine_->add_adapter({name, path}, replace);
}

std::string Session::render(const JsonFields& body) const {
  const api::Conversation conversation(body, *service_);
  return model().input_processor().tokenizer().escaper().unescape(conversation.prompt.text);
}

loading::MultiModalText Session::with_items(const JsonFields& body) const {
  const loading::Placeholders& placeholders = model().input_processor().placeholders();
  const auto prompt = body.require<std::string>("prompt");
  const std::vector<media::MultiModalItem::Kind> kinds = placeholders.kinds_in(prompt);
  const std::array urls{body.list<std::string>("images"), body.list<std::string>("videos")};
  const size_t images = std::ranges::count(kinds, media::MultiModalItem::Kind::kImage);
  if (images != urls[0].size() || kinds.size() - images != urls[1].size()) {
    reject("the prompt has placeholders for {} images and {} videos, and there are {} and {}",
           images, kinds.size() - images, urls[0].size(), urls[1].size());
  }
  api::MediaParts media(body, model());
  std::array<size_t, 2> read{};
  for (const media::MultiModalItem::Kind kind : kinds) {
    const auto which = static_cast<size_t>(kind);
    const char* name = kind == media::MultiModalItem::Kind::kImage ? "image" : "video";
    media.read(JsonFields({{name, urls[which][read[which]++]}}, ""), name);
  }
  return placeholders.resolve(placeholders.mark(prompt), media.items());
}

api::GenerationRequest Session::read(const JsonFields& body) const {
  if (body.has("input") || body.has("text_1")) {
    if (!model().source().pooling) reject("to embed with this model, set runner='pooling'");
    if (body.has("input")) return api::read_pooled_inputs(body, *service_);
    return api::read_scored_texts(body, body.list<std::string>("text_1"),
                                  body.list<std::string>("text_2"), *service_);
  }
  if (body.has("messages")) return api::read_chat_completion(body, *service_);
  const api::PromptReader reader(body, *service_, 0);
  api::GenerationRequest request = api::read_completion(body, *service_);
  if (body.has("images") || body.has("videos")) reader.read_into(with_items(body), request);
  return request;
}

std::unique_ptr<Ticket> Session::submit(const JsonFields& body, const std::shared_ptr<Inbox>& inbox,
                                        size_t tag) {
  const api::GenerationRequest request = read(body);
  if (request.prompts.size() != 1) body.reject("prompt", "must be one text, or one list of ids");
  return submit(request, body.get<std::string>("model"), inbox, tag);
}

std::unique_ptr<Ticket> Session::submit(const api::GenerationRequest& request,
                                        const std::optional<std::string>& adapter_name,
                                        const std::shared_ptr<Inbox>& inbox, size_t tag) {
  const engine::AdapterPtr adapter =
      adapter_name ? engine_->adapters().find(*adapter_name) : nullptr;
  if (adapter_name && !adapter) reject("there is no adapter called '{}'", *adapter_name);

  auto ticket = std::make_unique<Ticket>(request.prompts[0]);
  std::vector<std::pair<engine::Request, engine::Listener>> choices;
  for (size_t choice = 0; choice < request.n; ++choice) {
    const auto progress =
        std::make_shared<api::Progress>(std::chrono::steady_clock::now(), ticket->prompt.size());
    choices.emplace_back(request.choice(choice, adapter), [=, this](engine::Update update) {
      service_->metrics.record(update, *progress);
      inbox->put({tag, choice, std::move(update)});
    });
  }
  engine_->submit_all(std::move(choices), ticket->cancellation);
  return ticket;
}

}  // namespace isoline::library
