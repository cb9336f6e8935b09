#include "library/session.h"

#include <malloc.h>

#include "base/json.h"
#include "cli/flags/compiled_flags.h"
#include "server/requests/conversation.h"
#include "server/requests/media_parts.h"
#include "server/requests/prompts.h"

namespace isoline::library {

Session::Session(cli::ServeOptions options) {
  // The caller is no stranger, and may queue as much as it likes.
  engine::Options& own = options.engine;
  own.max_num_queued_reqs = own.max_num_queued_reqs.value_or(SIZE_MAX);
  own.max_num_queued_tokens = own.max_num_queued_tokens.value_or(SIZE_MAX);
  own.parallel.ignores_launcher = true;
  options.api.trust_request_chat_template = true;
  options.settle();
  cli::prepare_model(own);
  runtime_ = std::make_unique<engine::Runtime>(own);
  engine_ = std::make_unique<engine::Engine>(*runtime_);
  service_ = std::make_unique<server::Service>(*engine_, options.api);
}

Session::~Session() {
  engine_.reset();
  service_.reset();
  runtime_.reset();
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
  if (!runtime_->options().lora.enabled) reject("adapters need enable_lora=True");
  if (name.empty() || name.size() > engine::kMaxAdapterNameBytes) {
    reject("an adapter needs a name of 1 to {} bytes", engine::kMaxAdapterNameBytes);
  }
  engine_->adapters().add({name, path}, replace);
}

std::string Session::render(const JsonFields& body) const {
  const server::Conversation conversation(body, *service_);
  return runtime_->input_processor().tokenizer().escaper().unescape(conversation.prompt.text);
}

engine::MultiModalText Session::with_items(const JsonFields& body) const {
  const engine::Placeholders& placeholders = runtime_->input_processor().placeholders();
  const auto prompt = body.require<std::string>("prompt");
  const std::vector<media::MultiModalItem::Kind> kinds = placeholders.kinds_in(prompt);
  const std::array urls{body.list<std::string>("images"), body.list<std::string>("videos")};
  const size_t images = std::ranges::count(kinds, media::MultiModalItem::Kind::kImage);
  if (images != urls[0].size() || kinds.size() - images != urls[1].size()) {
    reject("the prompt has placeholders for {} images and {} videos, and there are {} and {}",
           images, kinds.size() - images, urls[0].size(), urls[1].size());
  }
  server::MediaParts media(body, *runtime_);
  std::array<size_t, 2> read{};
  for (const media::MultiModalItem::Kind kind : kinds) {
    const auto which = static_cast<size_t>(kind);
    const char* name = kind == media::MultiModalItem::Kind::kImage ? "image" : "video";
    media.read(JsonFields({{name, urls[which][read[which]++]}}, ""), name);
  }
  return placeholders.resolve(placeholders.mark(prompt), media.items());
}

server::GenerationRequest Session::read(const JsonFields& body) const {
  const server::PromptReader reader(body, *service_, 0);
  server::GenerationRequest request;
  if (body.has("input")) {
    if (!runtime_->source().pooling) reject("to embed with this model, set runner='pooling'");
    request.prompts = reader.read("input", 1);
    server::read_scheduling(body, request);
    return request;
  }
  if (body.has("messages")) return server::read_chat_completion(body, *service_);
  request = server::read_completion(body, *service_);
  if (body.has("images") || body.has("videos")) reader.read_into(with_items(body), request);
  return request;
}

std::unique_ptr<Ticket> Session::submit(const JsonFields& body, const std::shared_ptr<Inbox>& inbox,
                                        size_t tag) {
  const auto name = body.get<std::string>("model");
  const engine::AdapterPtr adapter = name ? engine_->adapters().find(*name) : nullptr;
  if (name && !adapter) reject("there is no adapter called '{}'", *name);
  const server::GenerationRequest request = read(body);
  if (request.prompts.size() != 1) body.reject("prompt", "must be one text, or one list of ids");

  auto ticket = std::make_unique<Ticket>(request.prompts[0]);
  std::vector<std::pair<engine::Request, engine::Listener>> choices;
  for (size_t choice = 0; choice < request.n; ++choice) {
    const auto progress =
        std::make_shared<server::Progress>(std::chrono::steady_clock::now(), ticket->prompt.size());
    choices.emplace_back(request.choice(choice, adapter), [=, this](engine::Update update) {
      service_->metrics.record(update, *progress);
      inbox->put({tag, choice, std::move(update)});
    });
  }
  engine_->submit_all(std::move(choices), ticket->cancellation);
  return ticket;
}

}  // namespace isoline::library
