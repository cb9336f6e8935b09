#include "server/reply.h"

#include <ctime>
#include <numeric>
#include <random>

#include "base/json.h"
#include "base/log.h"
#include "server/choices.h"
#include "server/errors.h"

namespace isoline::server {
namespace {

std::string random_hex() {
  std::random_device device;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", device(), device(), device(), device());
}

// Gathers the updates of one request. They reach it through Responder::post, one at a time.
class Reply {
 public:
  Reply(Endpoint endpoint, GenerationRequest request, std::string model_name,
        const engine::Language& language, std::shared_ptr<Responder> responder)
      : chat_(endpoint == Endpoint::kChat),
        request_(std::move(request)),
        model_name_(std::move(model_name)),
        id_((chat_ ? "chatcmpl-" : "cmpl-") + request_.id.value_or(random_hex())),
        writer_(request_, language),
        responder_(std::move(responder)),
        choices_(request_.choices()),
        generated_(choices_.size()),
        unfinished_(choices_.size()) {
    for (size_t i = 0; i < choices_.size(); ++i) choices_[i].index = i;
  }

  const GenerationRequest& request() const { return request_; }
  const engine::Cancellation& cancellation() const { return cancellation_; }

  void take(size_t index, engine::Update update) {
    if (unfinished_ == 0) return;
    if (update.finish && update.finish->reason == engine::Finish::Reason::kError) {
      return abandon(std::get<std::string>(update.finish->detail));
    }
    Choice& choice = choices_[index];
    if (request_.stream && chat_ && choice.is_first_part) stream(choice);  // Announces the role.
    ++generated_[index];
    if (update.finish) --unfinished_;
    choice.add(std::move(update));
    if (request_.stream) stream(choice);
    if (unfinished_ == 0) request_.stream ? end_stream() : send_whole();
  }

 private:
  Json envelope() const {
    const char* chat_object = request_.stream ? "chat.completion.chunk" : "chat.completion";
    return {{"id", id_},
            {"object", chat_ ? chat_object : "text_completion"},
            {"created", created_},
            {"model", model_name_}};
  }

  static Json usage(size_t prompt_tokens, size_t completion_tokens) {
    return {{"prompt_tokens", prompt_tokens},
            {"total_tokens", prompt_tokens + completion_tokens},
            {"completion_tokens", completion_tokens},
            {"prompt_tokens_details", nullptr}};
  }

  Json total_usage() const {
    return usage(request_.prompt_tokens(),
                 std::accumulate(generated_.begin(), generated_.end(), size_t{0}));
  }

  void stream(Choice& choice) {
    Json chunk = envelope();
    chunk["choices"].push_back(chat_ ? writer_.chat_delta(choice) : writer_.completion(choice));
    if (chat_ && choice.is_first_part) chunk["prompt_token_ids"] = writer_.prompt_token_ids(choice);
    if (request_.continuous_usage) {
      chunk["usage"] =
          usage(request_.prompts[choice.index / request_.n].size(), generated_[choice.index]);
    }
    responder_->send_event(to_text(chunk));
    writer_.move_past(choice);
    streaming_ = true;
  }

  void end_stream() {
    if (request_.final_usage) {
      Json chunk = envelope();
      chunk["choices"] = Json::array();
      chunk["usage"] = total_usage();
      responder_->send_event(to_text(chunk));
    }
    responder_->send_event("[DONE]");
    responder_->end_events();
  }

  void send_whole() {
    Json body = envelope();
    for (const char* unused : {"service_tier", "system_fingerprint", "kv_transfer_params"}) {
      body[unused] = nullptr;
    }
    body["usage"] = total_usage();
    if (chat_) {
      body["prompt_token_ids"] = writer_.prompt_token_ids(choices_.front());
      body["prompt_logprobs"] = writer_.prompt_logprobs(choices_.front());
    }
    // A tree of logprobs takes many times the memory of its text, so only one exists at a time.
    std::string text = to_text(body);
    text.pop_back();
    text += R"(,"choices":[)";
    for (const Choice& choice : choices_) {
      if (choice.index != 0) text += ',';
      text += to_text(chat_ ? writer_.chat_message(choice) : writer_.completion(choice));
    }
    text += "]}";
    responder_->send(200, std::move(text));
  }

  void abandon(const std::string& message) {
    log::error("{} failed: {}", id_, message);
    unfinished_ = 0;
    cancellation_.cancel();
    if (!streaming_) return responder_->send(500, error_body(500, message));
    responder_->send_event(error_body(500, message));
    end_stream();
  }

  bool chat_;
  GenerationRequest request_;
  std::string model_name_;
  std::string id_;
  std::time_t created_ = std::time(nullptr);
  ChoiceWriter writer_;
  std::shared_ptr<Responder> responder_;
  engine::Cancellation cancellation_;
  std::vector<Choice> choices_;
  std::vector<size_t> generated_;  // Tokens, by choice.
  size_t unfinished_;
  bool streaming_ = false;
};

}  // namespace

void start_reply(Endpoint endpoint, GenerationRequest request, const std::string& model_name,
                 engine::Engine& engine, const std::shared_ptr<Responder>& responder) {
  for (const std::vector<TokenId>& prompt : request.prompts) {
    engine.validate({prompt, request.params});
  }

  const auto reply = std::make_shared<Reply>(endpoint, std::move(request), model_name,
                                             engine.runtime().language(), responder);
  responder->on_disconnect([cancellation = reply->cancellation()] { cancellation.cancel(); });
  const GenerationRequest& wanted = reply->request();
  for (size_t index = 0; index < wanted.choices(); ++index) {
    engine::Request choice{wanted.prompts[index / wanted.n], wanted.params};
    if (auto& seed = choice.params.seed) {
      seed = static_cast<int64_t>(static_cast<uint64_t>(*seed) + index % wanted.n);
    }
    const auto listener = [reply, responder, index](engine::Update update) {
      responder->post([reply, index, update = std::move(update)]() mutable {
        reply->take(index, std::move(update));
      });
    };
    engine.submit(std::move(choice), listener, reply->cancellation());
  }
}

}  // namespace isoline::server
