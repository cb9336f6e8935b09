#include "server/reply.h"

#include <algorithm>

#include "base/log.h"
#include "text/detokenizer.h"
#include "text/unicode.h"

namespace isoline::server {

namespace {

using Kind = text::ReplyPart::Kind;

std::string too_many_logprobs() {
  return fmt::format("the reply would hold more than {} logprobs; ask for fewer at once",
                     kMaxHeldLogprobs);
}

}  // namespace

std::string Choice::text_of(Kind kind) const {
  std::string text;
  for (const text::ReplyPart& part : parts) {
    if (part.kind == kind) text += part.text;
  }
  return text;
}

size_t Choice::calls() const {
  return earlier_calls + std::ranges::count(parts, Kind::kCall, &text::ReplyPart::kind);
}

Reply::Reply(const Call& call, GenerationRequest request)
    : service_(call.service),
      responder_(call.responder),
      request_(std::move(request)),
      id_(call.id),
      model_(call.model),
      adapter_(call.adapter),
      unfinished_(request_.choices()) {
  for (size_t i = 0; i < request_.choices(); ++i) {
    choices_.push_back({.index = i});
    tracks_.push_back(
        {{call.arrived, request_.prompt_of(i).size()}, text::ReplyParser(request_.format)});
    if (!request_.echoes.empty())
      text::append_part(choices_[i].parts, Kind::kContent, request_.echoes[i / request_.n]);
  }
}

void Reply::start(bool detached) {
  if (const std::optional<int64_t> top = request_.params.prompt_logprobs) {
    const size_t vocabulary_size = service_.engine.runtime().vocabulary_size();
    const size_t each = 1 + std::min<size_t>(*top, vocabulary_size);  // -1 stands for all.
    logprobs_held_ = request_.n * request_.prompt_tokens() * each;
    if (logprobs_held_ > kMaxHeldLogprobs) throw InputError(too_many_logprobs(), "prompt_logprobs");
  }
  const auto self = shared_from_this();
  std::vector<std::pair<engine::Request, engine::Listener>> requests;
  for (size_t index = 0; index < request_.choices(); ++index) {
    requests.emplace_back(request_.choice(index, adapter_), [self, index](engine::Update update) {
      self->responder_->post([self, index, update = std::move(update)]() mutable {
        self->take(index, std::move(update));
      });
    });
  }
  // First, since the reply may be over, and the connection on its next request, by the time that
  // submitting returns.
  if (!detached) {
    responder_->on_disconnect([weak = weak_from_this()] {
      if (const auto reply = weak.lock()) reply->cancel();
    });
  }
  if (request_.stream) responder_->expect_events();
  if (service_.settings.log_requests) log_request();
  service_.engine.submit_all(std::move(requests), cancellation_);
}

void Reply::log_request() const {
  const engine::SamplingParams& params = request_.params;
  const engine::Language& language = service_.language();
  for (const std::vector<TokenId>& prompt : request_.prompts) {
    const std::string text =
        language.has_tokenizer() ? text::decode(language.tokenizer(), prompt, false) : "";
    log::info("request {}: n {}, temperature {}, top_p {}, top_k {}, {} prompt tokens: {}", id_,
              request_.n, params.temperature, params.top_p, params.top_k, prompt.size(),
              text::repair_utf8(text.substr(0, service_.settings.max_log_len)));
  }
}

void Reply::cancel() {
  cancellation_.cancel();
  for (; unfinished_ > 0; --unfinished_) service_.metrics.record_abort();
}

void Reply::take(size_t index, engine::Update update) {
  if (unfinished_ == 0) return;
  service_.metrics.record(update, tracks_[index].progress);
  if (update.finish) --unfinished_;
  if (update.finish && update.finish->reason == engine::Finish::Reason::kError) {
    const auto& message = std::get<std::string>(update.finish->detail);
    log::error("request {} failed: {}", id_, message);
    cancel();
    return fail(update.finish->blames_request ? 400 : 500, message);
  }

  if (update.logprobs && !request_.stream) logprobs_held_ += 1 + update.logprobs->top.size();
  if (logprobs_held_ > kMaxHeldLogprobs) {
    cancel();
    return fail(400, too_many_logprobs());
  }

  Choice& choice = choices_[index];
  add(choice, std::move(update));
  if (request_.stream &&
      (choice.is_first_part || choice.finish || choice.tokens.size() >= request_.stream_interval)) {
    stream(choice);
    choice = {.index = index,
              .is_first_part = false,
              .finish = choice.finish,
              .text_offset = choice.text_offset,
              .earlier_calls = choice.calls(),
              .unfinished_character = choice.unfinished_character};
  }
  if (unfinished_ == 0) end();
}

void Reply::add(Choice& choice, engine::Update update) {
  Track& track = tracks_[choice.index];
  const bool was_reasoning = track.parser.in_reasoning();
  track.parser.push(update.text, choice.parts);
  if (update.finish) track.parser.finish(choice.parts);
  if (was_reasoning || track.parser.in_reasoning()) ++track.reasoning_tokens;
  if (!request_.include_reasoning) {
    std::erase_if(choice.parts,
                  [](const text::ReplyPart& part) { return part.kind == Kind::kReasoning; });
  }
  if (service_.settings.log_outputs) track.logged += update.text;

  if (update.token) choice.tokens.push_back(*update.token);
  if (update.logprobs) choice.logprobs.push_back(*std::move(update.logprobs));
  if (!update.prompt_logprobs.empty()) choice.prompt_logprobs = std::move(update.prompt_logprobs);
  choice.embedding = std::move(update.embedding);
  choice.finish = std::move(update.finish);
}

void Reply::end() {
  size_t longest = 0;
  for (const Track& track : tracks_) {
    longest = std::max(longest, track.progress.generated);
    if (!service_.settings.log_outputs) continue;
    log::info("reply {}: {}", id_,
              text::repair_utf8(track.logged.substr(0, service_.settings.max_log_len)));
  }
  const size_t room = service_.max_model_len();
  service_.metrics.record_request(
      request_.n, std::min(room, request_.params.max_tokens.value_or(room)), longest);
  finish();
}

std::optional<std::string> Reply::fingerprint() const {
  const std::optional<std::string>& base = service_.settings.fingerprint;
  return base && adapter_ ? *base + "+" + short_hex(adapter_->digest) : base;
}

Usage Reply::usage_of(size_t choice) const {
  const Progress& progress = tracks_[choice].progress;
  return {progress.prompt_tokens, progress.cached_tokens, progress.generated,
          tracks_[choice].reasoning_tokens};
}

// A prompt counts once, however many choices it has.
Usage Reply::usage() const {
  Usage total;
  for (size_t i = 0; i < tracks_.size(); ++i) {
    const Usage own = usage_of(i);
    total.generated += own.generated;
    total.reasoning += own.reasoning;
    if (i % request_.n != 0) continue;
    total.prompt += own.prompt;
    total.cached += own.cached;
  }
  return total;
}

}  // namespace isoline::server
