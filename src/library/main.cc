// The entry points of libisoline.

#include <poll.h>

#include "base/json.h"
#include "cli/flags/parser.h"
#include "isoline/isoline.h"
#include "library/session.h"

namespace isoline {
namespace {

// The caller cannot name our own exceptions.
template <typename Action>
auto with_standard_errors(const Action& action) {
  try {
    return action();
  } catch (const InputError& error) {
    throw std::invalid_argument(error.what());
  } catch (const cli::UsageError& error) {
    throw std::invalid_argument(error.what());
  }
}

JsonFields body_of(Json body, const Sampling& sampling) {
  const auto set = [&](const char* key, const auto& value) {
    body[key] = value ? Json(*value) : Json();
  };
  set("temperature", sampling.temperature);
  set("top_p", sampling.top_p);
  set("top_k", sampling.top_k);
  set("seed", sampling.seed);
  set("max_tokens", sampling.max_tokens);
  body["stop"] = sampling.stop;
  if (!sampling.json_schema.empty()) body["structured_outputs"]["json"] = sampling.json_schema;
  if (!sampling.adapter.empty()) body["model"] = sampling.adapter;
  return {std::move(body), ""};
}

Completion complete(library::Session& session, const JsonFields& body, const OnText& on_text) {
  const auto inbox = std::make_shared<library::Inbox>();
  const auto ticket = with_standard_errors([&] { return session.submit(body, inbox, 0); });
  Completion completion;
  while (true) {
    pollfd letters{inbox->descriptor(), POLLIN};
    ::poll(&letters, 1, -1);
    for (const auto& [tag, choice, update] : inbox->take()) {
      if (update.finish) update.finish->throw_if_error();
      if (update.token) completion.tokens.push_back(*update.token);
      completion.text += update.text;
      completion.stopped = update.finish && update.finish->reason == engine::Finish::Reason::kStop;
      const bool goes_on = !on_text || update.text.empty() || on_text(update.text);
      if (update.finish || !goes_on) return completion;
    }
  }
}

}  // namespace

struct Llm::State : library::Session {
  using Session::Session;
};

Llm::Llm(const std::string& model, std::vector<std::string> flags)
    : state_(with_standard_errors([&] {
        flags.insert(flags.begin(), "--model=" + model);
        cli::ServeOptions options;
        cli::parse_flags(options.flags(), flags);
        return std::make_unique<State>(std::move(options));
      })) {}

Llm::Llm(Llm&&) noexcept = default;
Llm& Llm::operator=(Llm&&) noexcept = default;
Llm::~Llm() = default;

Completion Llm::generate(std::string_view prompt, const Sampling& sampling,
                         const OnText& on_text) const {
  return complete(*state_, body_of({{"prompt", prompt}}, sampling), on_text);
}

Completion Llm::chat(const std::vector<Message>& messages, const Sampling& sampling,
                     const OnText& on_text) const {
  Json list = Json::array();
  for (const auto& [role, content] : messages)
    list.push_back({{"role", role}, {"content", content}});
  return complete(*state_, body_of({{"messages", std::move(list)}}, sampling), on_text);
}

}  // namespace isoline
