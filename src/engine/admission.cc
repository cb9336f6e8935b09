#include "engine/admission.h"

#include <algorithm>
#include <random>
#include <set>

#include "base/random.h"
#include "engine/adapters/adapter_store.h"
#include "engine/requests/embedding.h"
#include "engine/requests/generation.h"

namespace isoline::engine {
namespace {

// min_tokens forbids the stop tokens for a while, and something must be left to choose.
void check_a_token_is_left(const loading::SamplingParams& params,
                           const loading::InputProcessor& input_processor, size_t vocabulary_size) {
  if (params.min_tokens == 0) return;
  std::set<TokenId> stops(params.stop_token_ids.begin(), params.stop_token_ids.end());
  if (!params.ignore_eos)
    stops.insert(input_processor.end_tokens().begin(), input_processor.end_tokens().end());
  const bool none_left = params.allowed_token_ids.empty()
                             ? stops.size() == vocabulary_size
                             : std::ranges::all_of(params.allowed_token_ids,
                                                   [&](TokenId id) { return stops.contains(id); });
  if (none_left) {
    throw InputError("min_tokens cannot be met: every allowed token stops the reply", "min_tokens");
  }
}

void check_encoder_inputs(const Request& request, size_t most_tokens) {
  size_t end = 0;
  for (const auto& [first, encoder_input] : request.encoder_inputs) {
    if (encoder_input->tokens() > most_tokens || first < end ||
        first + encoder_input->tokens() > request.prompt.size()) {
      throw InputError("an image does not fit the model, or its place in the prompt", "prompt");
    }
    end = first + encoder_input->tokens();
  }
}

// Takes the tokens as if they had just been sampled, so that penalties, grammars, stops and the
// random numbers go on from there.
std::vector<Update> replay(RequestState& work, std::span<const TokenId> tokens) {
  std::vector<Update> updates;
  for (const TokenId token : tokens) {
    throw_if_cancelled();
    const auto refuse = [&](std::string_view problem) {
      throw InputError(
          fmt::format("'resume_token_ids' is not this request's reply: its token {} {}",
                      updates.size(), problem),
          "resume_token_ids");
    };
    if (!updates.empty() && updates.back().finish) refuse("comes after the end");
    Update update = work.advance({.token = token}).value();
    if (!update.token) refuse("is not one that the structured output allows");
    update.is_resumed = true;
    updates.push_back(std::move(update));
  }
  return updates;
}

}  // namespace

Admission::Admission(const loading::ServedModel& model)
    : model_(model), base_seed_(model.options().seed.value_or(std::random_device()())) {}

void Admission::validate(const Request& request) const {
  const loading::Options& options = model_.options();
  const size_t limit = model_.plan().max_model_len;
  const size_t size = request.prompt.size();
  const bool replies = !model_.source().pooling && !request.params.prompt_only;
  if (size == 0) throw InputError("the prompt is empty", "prompt");
  if (size + (replies ? 1 : 0) > limit) {
    throw InputError(
        fmt::format("This model's maximum context length is {} tokens. The prompt has {} tokens{}.",
                    limit, size, replies ? ", which leaves no room for a reply" : ""),
        "prompt");
  }
  if (size > options.max_prompt_length.value_or(limit)) {
    throw InputError(fmt::format("the prompt has {} tokens, and max_prompt_length is {}", size,
                                 *options.max_prompt_length),
                     "prompt");
  }
  loading::check_token_ids(request.prompt, model_.vocabulary_size(), "prompt");
  loading::check_token_ids(request.resumed, model_.vocabulary_size(), "resume_token_ids");
  check_encoder_inputs(request, model_.plan().encoder.outputs);
  request.params.validate(model_.vocabulary_size(), options.max_logprobs);
  check_a_token_is_left(request.params, model_.input_processor(), model_.vocabulary_size());
}

void Admission::check_room(size_t requests, size_t in_flight, size_t prompt_tokens) const {
  const size_t most_requests = model_.options().max_num_queued_reqs.value_or(SIZE_MAX);
  const size_t most_tokens = model_.options().max_num_queued_tokens.value_or(SIZE_MAX);
  if (requests > 1 && requests > most_requests) {
    reject("the request has {} sequences, and --max-num-queued-reqs is {}", requests,
           most_requests);
  }
  if (in_flight + requests > most_requests) {
    throw Overloaded(
        fmt::format("the queue is full: {} requests are in flight, and "
                    "--max-num-queued-reqs is {}",
                    in_flight, most_requests));
  }
  if (prompt_tokens >= most_tokens) {
    throw Overloaded(
        fmt::format("the queue is full: {} prompt tokens are waiting, and "
                    "--max-num-queued-tokens is {}",
                    prompt_tokens, most_tokens));
  }
}

Job Admission::make_job(Request request, Listener listener, const Cancellation& cancellation) {
  Job job{.listener = std::move(listener),
          .cancellation = cancellation,
          .unread_prompt = request.prompt.size(),
          .adapter = request.adapter,
          .encoder_inputs = std::move(request.encoder_inputs),
          .is_salted = !request.cache_salt.empty(),
          .prompt_size = request.prompt.size()};
  const std::vector<TokenId> resumed = std::move(request.resumed);
  const bool hands_over = request.hands_over;
  job.work = make_work(std::move(request));
  job.resumed = replay(*job.work, resumed);
  Sequence& sequence = job.work->sequence();
  if (hands_over) sequence.hand_over = std::make_shared<bool>();
  for (const auto& [first, input] : job.encoder_inputs)
    sequence.encoder_digests.emplace_back(Range{first, input->tokens()}, input->digest);
  return job;
}

int64_t Admission::draw_seed() {
  constexpr unsigned kSeedBits = 52;
  return static_cast<int64_t>(RandomStream(base_seed_).bits(submitted_++) >> (64 - kSeedBits));
}

std::unique_ptr<RequestState> Admission::make_work(Request request) {
  const int64_t priority = model_.options().schedule_by_priority ? request.priority : 0;
  const AdapterId adapter = request.adapter ? request.adapter->id : kBaseModel;
  const Digest cache_namespace = Hasher()
                                     .add(fmt::format("{} {}", request.tenant, request.cache_salt))
                                     .add(request.adapter ? request.adapter->digest : Digest{})
                                     .finish();
  std::unique_ptr<RequestState> work;
  const std::optional<models::Pooling>& pooling = model_.source().pooling;
  if (pooling && request.is_by_token) {
    work = std::make_unique<TokenEmbeddings>(std::move(request), *pooling, model_.pooler());
  } else if (pooling) {
    work = std::make_unique<Embedding>(std::move(request), *pooling, model_.pooler());
  } else {
    loading::SamplingParams& params = request.params;
    const size_t room = model_.plan().max_model_len - request.prompt.size();
    params.max_tokens = std::min(
        {params.max_tokens.value_or(room), room, model_.input_processor().longest_reply()});
    if (!params.seed) params.seed = draw_seed();
    work = std::make_unique<Generation>(std::move(request), model_.input_processor(),
                                        model_.vocabulary_size(), model_.options().logprobs_mode);
  }
  work->sequence().priority = priority;
  work->sequence().cache_namespace = cache_namespace;
  work->sequence().adapter = adapter;
  return work;
}

}  // namespace isoline::engine
