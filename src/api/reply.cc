#include "api/reply.h"

#include <algorithm>

#include "api/failure.h"
#include "base/log.h"
#include "base/memory.h"
#include "text/detokenizer.h"
#include "text/unicode.h"

namespace isoline::api {

namespace {

using Kind = text::ReplyPart::Kind;

// What each takes at the peak: as a value, and as JSON in a buffer that is growing.
constexpr size_t kBytesPerToken = 64;
constexpr size_t kBytesPerLogprob = 320;

std::string too_large(size_t bytes, size_t limit) {
  return fmt::format(
      "the reply would take {} of memory, and one may have half of --reply-memory-bytes, which is "
      "{}; ask for less at once",
      format_bytes(bytes), format_bytes(limit));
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
      tenant_(call.tenant),
      id_(call.id),
      model_(call.model),
      adapter_(call.adapter),
      replica_(call.replica),
      trace_(call.trace),
      unfinished_(request_.choices()),
      memory_(std::make_shared<MemoryBudget::Lease>(service_.reply_memory)) {
  // Several prompts would share the seed, so each of their choices is left to draw its own.
  if (!request_.params.seed && request_.prompts.size() == 1 &&
      !service_.engine.model().source().pooling)
    request_.params.seed = drawn_seed_ = service_.engine.draw_seed();
  for (size_t i = 0; i < request_.choices(); ++i) {
    choices_.push_back({.index = i});
    tracks_.push_back(
        {{call.arrived, request_.prompt_of(i).size()}, text::ReplyParser(request_.format)});
    if (!request_.echoes.empty())
      text::append_part(choices_[i].parts, Kind::kContent, request_.echoes[i / request_.n]);
  }
}

size_t Reply::bytes_for(size_t generated) const {
  const size_t width = service_.engine.model().vocabulary_size();
  if (request_.stream) {
    const size_t unsent = std::min(request_.stream_interval, service_.max_model_len());
    generated = std::min(generated, request_.choices() * unsent);
  }
  const auto per_token = [&](std::optional<int64_t> top) {
    return top ? (1 + std::min<size_t>(*top, width)) * kBytesPerLogprob : 0;  // -1 stands for all.
  };
  const size_t prompts = request_.n * prompt_tokens_;
  return request_.choices() * request_.embedding_bytes +
         prompts * per_token(request_.params.prompt_logprobs) +
         generated * (kBytesPerToken + per_token(request_.params.logprobs));
}

void Reply::hold(size_t bytes) {
  const size_t limit = service_.reply_memory.limit();
  if (bytes > limit / 2) throw InputError(too_large(bytes, limit));
  if (!memory_->cover(bytes)) {
    throw engine::Overloaded(
        fmt::format("the queue is full: its replies hold most of the {} of "
                    "--reply-memory-bytes",
                    format_bytes(limit)));
  }
}

// Most replies end long before their limit. So a reply is refused if the limit that it names could
// never fit, but it takes only what it is sure to need, and the rest as it grows.
void Reply::reserve_memory() {
  const loading::SamplingParams& params = request_.params;
  const size_t room = service_.max_model_len();
  const size_t named = std::min(params.max_tokens.value_or(params.ignore_eos ? room : 0), room);
  const size_t most = bytes_for(request_.choices() * named);
  const size_t sure = params.ignore_eos ? named : std::min(params.min_tokens, room);
  hold(most > service_.reply_memory.limit() / 2 ? most : bytes_for(request_.choices() * sure));
}

void Reply::start(bool detached) {
  is_detached_ = detached;
  reserve_memory();
  const auto self = shared_from_this();
  std::vector<std::pair<engine::Request, engine::Listener>> requests;
  for (size_t index = 0; index < request_.choices(); ++index) {
    requests.emplace_back(request_.choice(index, adapter_), [self, index](engine::Update update) {
      self->responder_->post([self, index, update = std::move(update)]() mutable {
        self->take(index, std::move(update));
      });
    });
    requests.back().first.tenant = tenant_;
  }
  // First, since the reply may be over, and the connection on its next request, by the time that
  // submitting returns.
  if (!detached) {
    // The responder keeps the callback, and so the lease, until the client has read the reply.
    responder_->on_interruption([weak = weak_from_this(), memory = memory_](bool client_waits) {
      const auto reply = weak.lock();
      if (reply && reply->unfinished_ > 0)
        client_waits ? reply->abort(503, std::string(kShuttingDown)) : reply->cancel();
    });
  }
  if (service_.settings.log_requests) log_request();
  service_.engine.submit_all(std::move(requests), cancellation_, replica_);
  // Clients give up on a response whose header does not come.
  if (request_.stream) responder_->post([self] { self->open_stream(); });
}

void Reply::open_stream() {
  if (!request_.stream || unfinished_ == 0 || std::exchange(has_stream_, true)) return;
  responder_->open_events([weak = weak_from_this()] {
    if (const auto reply = weak.lock(); reply && reply->unfinished_ > 0) reply->break_silence();
  });
  admit();
}

void Reply::log_request() const {
  const loading::SamplingParams& params = request_.params;
  const loading::InputProcessor& input_processor = service_.input_processor();
  for (const std::vector<TokenId>& prompt : request_.prompts) {
    const std::string text = input_processor.has_tokenizer()
                                 ? text::decode(input_processor.tokenizer(), prompt, false)
                                 : "";
    log::info("request {}: n {}, temperature {}, top_p {}, top_k {}, {} prompt tokens: {}", id_,
              request_.n, params.temperature, params.top_p, params.top_k, prompt.size(),
              text::repair_utf8(text.substr(0, service_.settings.max_log_len)));
  }
}

void Reply::cancel() {
  cancellation_.cancel();
  for (Track& track : tracks_) {
    if (track.has_ended) continue;
    service_.metrics.record_abort(track.progress.replica);
    end_track(track, /*has_failed=*/false);
  }
  choices_.clear();  // Else the engine's thread may be the one to free them.
}

void Reply::abort(int status, const std::string& message) {
  open_stream();
  cancel();
  fail(status, message);
}

void Reply::take(size_t index, engine::Update update) {
  if (unfinished_ == 0) return;
  std::optional<CancellationScope> own_scope;  // A detached reply outlives its connection's.
  if (is_detached_) own_scope.emplace(cancellation_);
  try {
    open_stream();
    absorb(index, std::move(update));
  } catch (...) {
    const StatusError error = explain_exception(id_);
    abort(error.status(), error.what());
  }
}

void Reply::absorb(size_t index, engine::Update update) {
  if (!fingerprint_) fingerprint_ = service_.fingerprint(adapter_);
  service_.metrics.record(update, tracks_[index].progress);
  using enum engine::Finish::Reason;
  const auto ends_by = [&](auto reason) {
    return update.finish && update.finish->reason == reason;
  };
  if (update.finish) end_track(tracks_[index], ends_by(kError));
  if (ends_by(kAbort) && !has_abort_reason())
    return abort(503, std::get<std::string>(update.finish->detail));
  if (ends_by(kError)) {
    const auto& message = std::get<std::string>(update.finish->detail);
    log::error("request {} failed: {}", id_, message);
    return abort(update.finish->blames_request ? 400 : 500, message);
  }
  if (update.token) hold(bytes_for(++generated_));

  Choice& choice = choices_[index];
  const bool is_resumed = update.is_resumed;
  add(choice, std::move(update));
  if (is_resumed) {
    skip(choice);
    choice.clear();
  }
  if (request_.stream &&
      (choice.is_first_part || choice.finish || choice.tokens.size() >= request_.stream_interval)) {
    stream(choice);
    choice.clear();
  }
  if (unfinished_ == 0) end();
}

void Reply::add(Choice& choice, engine::Update update) {
  Track& track = tracks_[choice.index];
  const bool was_reasoning = track.parser.in_reasoning();
  track.parser.push(update.text, choice.parts);
  if (const auto& finish = update.finish) {
    const bool is_whole = finish->reason == engine::Finish::Reason::kStop &&
                          !std::holds_alternative<std::string>(finish->detail);
    track.parser.finish(is_whole, choice.parts);
  }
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

void Reply::end_track(Track& track, bool has_failed) {
  track.has_ended = true;
  --unfinished_;
  if (!service_.tracer || !track.progress.begun) return;
  Span span = request_span(trace_, id_, request_.params, request_.n, track.progress);
  span.has_failed = has_failed;
  service_.tracer->add(std::move(span));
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
  service_.metrics.record_request(tracks_[0].progress.replica, request_.n,
                                  std::min(room, request_.params.max_tokens.value_or(room)),
                                  longest);
  finish();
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

}  // namespace isoline::api
