// The entry points of libisoline.

#include <poll.h>

#include "api/requests/constraints.h"
#include "api/requests/conversation.h"
#include "api/requests/prompts.h"
#include "config/parser.h"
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
  } catch (const config::UsageError& error) {
    throw std::invalid_argument(error.what());
  }
}

struct Prompt {
  std::vector<TokenId> tokens;
  text::Reasoning reasoning = text::Reasoning::kNone;
  const text::ReasoningFormat* markers = &text::kThinkTags;
};

api::GenerationRequest request_for(Prompt prompt, const Sampling& sampling,
                                   const api::Service& service) {
  if (service.engine.model().source().pooling) {
    reject("this model makes embeddings, and does not generate text");
  }
  api::GenerationRequest request{.prompts{std::move(prompt.tokens)}};
  loading::SamplingParams& params = request.params = service.input_processor().default_params();
  params.temperature = sampling.temperature.value_or(params.temperature);
  params.top_p = sampling.top_p.value_or(params.top_p);
  params.top_k = sampling.top_k.value_or(params.top_k);
  if (sampling.seed != -1) params.seed = sampling.seed;  // As in the server, -1 is no seed.
  if (sampling.max_tokens) params.max_tokens = sampling.max_tokens;
  params.stop = sampling.stop;
  params.reasoning_markers = prompt.markers;
  api::constrain_reply(sampling.json_schema, prompt.reasoning, service, params);
  return request;
}

Completion complete(library::Session& session, const std::function<Prompt()>& make_prompt,
                    const Sampling& sampling, const OnText& on_text) {
  const auto inbox = std::make_shared<library::Inbox>();
  const auto ticket = with_standard_errors([&] {
    const auto adapter = sampling.adapter.empty() ? std::nullopt : std::optional(sampling.adapter);
    return session.submit(request_for(make_prompt(), sampling, session.service()), adapter, inbox,
                          0);
  });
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
        config::ServeOptions options;
        config::parse_flags(options.flags(), flags);
        return std::make_unique<State>(std::move(options));
      })) {}

Llm::Llm(Llm&&) noexcept = default;
Llm& Llm::operator=(Llm&&) noexcept = default;
Llm::~Llm() = default;

Completion Llm::generate(std::string_view prompt, const Sampling& sampling,
                         const OnText& on_text) const {
  const auto encode = [&] { return Prompt{api::encode_prompt(prompt, true, state_->service())}; };
  return complete(*state_, encode, sampling, on_text);
}

Completion Llm::chat(const std::vector<Message>& messages, const Sampling& sampling,
                     const OnText& on_text) const {
  const auto render = [&] {
    const api::Service& service = state_->service();
    std::vector<std::pair<std::string, std::string>> turns;
    for (const auto& [role, content] : messages) turns.emplace_back(role, content);
    const api::Conversation conversation(turns, service);
    // A template writes its own BOS.
    return Prompt{api::encode_prompt(conversation.prompt.text, false, service),
                  conversation.parses_reasoning ? conversation.reasoning : text::Reasoning::kNone,
                  conversation.markers};
  };
  return complete(*state_, render, sampling, on_text);
}

}  // namespace isoline
