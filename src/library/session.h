#pragma once

#include <memory>

#include "api/requests/requests.h"
#include "config/server_flags.h"
#include "library/inbox.h"

// The engine inside another program. It takes the flags of `isoline serve` and the bodies of its
// requests, so each of those means here what it means there.
namespace isoline::library {

// A request that is in flight. Letting go of it cancels it.
class Ticket {
 public:
  explicit Ticket(std::vector<TokenId> tokens) : prompt(std::move(tokens)) {}
  Ticket(const Ticket&) = delete;
  Ticket& operator=(const Ticket&) = delete;
  ~Ticket() { cancellation.cancel(); }

  std::vector<TokenId> prompt;
  Cancellation cancellation;
};

// A loaded model and its engine. Any thread may call it.
class Session {
 public:
  // The options have been filled from their flags.
  explicit Session(config::ServeOptions options);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  const loading::ServedModel& model() const { return engine_->model(); }
  engine::EngineGroup& engine() { return *engine_; }
  api::Service& service() { return *service_; }

  // Loads the adapter unless one has that name. Without a path, one must have.
  void provide_adapter(const std::string& name, const std::string& path, bool replace);

  // What the chat template makes of the body's `messages`.
  std::string render(const JsonFields& body) const;

  // The request has one prompt. Its updates go to the inbox, under `tag`.
  std::unique_ptr<Ticket> submit(const api::GenerationRequest& request,
                                 const std::optional<std::string>& adapter_name,
                                 const std::shared_ptr<Inbox>& inbox, size_t tag);
  // `body` has `messages`, one `prompt`, one `input` to embed, or `text_1` and `text_2` to score.
  // Its `model` may name an adapter. A prompt may hold placeholders for its `images` and `videos`,
  // which are URLs.
  std::unique_ptr<Ticket> submit(const JsonFields& body, const std::shared_ptr<Inbox>& inbox,
                                 size_t tag);

 private:
  api::GenerationRequest read(const JsonFields& body) const;
  loading::MultiModalText with_items(const JsonFields& body) const;

  std::unique_ptr<api::Service> service_;  // Outlives the engine, to take its last updates.
  std::unique_ptr<engine::EngineGroup> engine_;
  std::mutex adapters_mutex_;
};

}  // namespace isoline::library
