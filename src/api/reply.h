#pragma once

#include <memory>

#include "api/requests/requests.h"

namespace isoline::api {

// All of one reply, or the part of it that has not been streamed yet.
struct Choice {
  size_t index = 0;
  bool is_first_part = true;
  std::vector<text::ReplyPart> parts;
  std::vector<TokenId> tokens;
  std::vector<engine::Logprobs> logprobs;
  std::vector<engine::Logprobs> prompt_logprobs;
  std::vector<float> embedding;
  std::optional<engine::Finish> finish;

  // Of the parts that were streamed before.
  size_t text_offset = 0;  // In characters.
  size_t earlier_calls = 0;
  std::string unfinished_character;

  std::string text_of(text::ReplyPart::Kind kind) const;
  size_t calls() const;  // With the earlier ones.
  // Makes way for the next part.
  void clear() {
    *this = {.index = index,
             .is_first_part = false,
             .finish = finish,
             .text_offset = text_offset,
             .earlier_calls = calls(),
             .unfinished_character = unfinished_character};
  }
  bool stopped() const { return finish && finish->reason == engine::Finish::Reason::kStop; }
};

struct Usage {
  size_t prompt = 0;
  size_t cached = 0;
  size_t generated = 0;
  size_t reasoning = 0;
};

// Runs one request in the engine, and gathers its updates. A subclass writes them in its API's
// shape; its functions are called as the responder's tasks, one at a time.
class Reply : public std::enable_shared_from_this<Reply> {
 public:
  Reply(const Call& call, GenerationRequest request);
  Reply(const Reply&) = delete;
  Reply& operator=(const Reply&) = delete;
  virtual ~Reply() = default;

  // Throws, with nothing submitted or sent, if the engine refuses any choice or there is no memory
  // for the reply. The work is cancelled when the client goes, unless it is `detached`.
  void start(bool detached = false);

 protected:
  // With a streamed request: once the engine has taken it, and whenever it has long been silent.
  virtual void admit() {}
  virtual void break_silence() {}
  // With a streamed request, for each part of a choice.
  virtual void stream(Choice& choice) = 0;
  // For the part of a choice that the client had already, and so is not sent.
  virtual void skip(Choice& /*choice*/) {}
  // Whether its API can say that the server has cut a reply short. Else that is an error.
  virtual bool has_abort_reason() const { return false; }
  // When every choice has ended.
  virtual void finish() = 0;
  virtual void fail(int status, const std::string& message) = 0;

  void cancel();
  Usage usage() const;
  Usage usage_of(size_t choice) const;

  Service& service() const { return service_; }
  Responder& responder() const { return *responder_; }
  const GenerationRequest& request() const { return request_; }
  std::vector<Choice>& choices() { return choices_; }
  size_t tenant() const { return tenant_; }
  const std::string& id() const { return id_; }
  const std::string& model() const { return model_; }
  // Of the weights that gave its first token.
  const std::optional<std::string>& fingerprint() const { return fingerprint_; }
  const std::optional<int64_t>& drawn_seed() const { return drawn_seed_; }  // If it came with none.

 private:
  struct Track {
    Progress progress;
    text::ReplyParser parser;
    size_t reasoning_tokens = 0;
    std::string logged;
    bool has_ended = false;
  };

  size_t bytes_for(size_t generated) const;
  void reserve_memory();
  void hold(size_t bytes);
  void open_stream();
  void abort(int status, const std::string& message);
  void take(size_t index, engine::Update update);
  void absorb(size_t index, engine::Update update);
  void add(Choice& choice, engine::Update update);
  void end_track(Track& track, bool has_failed);
  void end();
  void log_request() const;

  Service& service_;
  ResponderPtr responder_;
  GenerationRequest request_;
  size_t tenant_;
  std::string id_;
  std::string model_;
  engine::AdapterPtr adapter_;
  std::optional<size_t> replica_;
  TraceContext trace_;
  std::optional<int64_t> drawn_seed_;
  std::optional<std::string> fingerprint_;
  Cancellation cancellation_;
  std::vector<Choice> choices_;
  std::vector<Track> tracks_;
  size_t unfinished_;
  bool is_detached_ = false;
  bool has_stream_ = false;
  size_t prompt_tokens_ = request_.prompt_tokens();
  size_t generated_ = 0;  // By all choices.
  std::shared_ptr<MemoryBudget::Lease> memory_;
};

}  // namespace isoline::api
