#pragma once

#include "api/errors.h"
#include "api/handlers/choices.h"
#include "api/reply.h"

namespace isoline::api {

// The reply of a pooling model: one vector for each prompt, and never a stream.
class PooledReply final : public Reply {
 public:
  struct Shape {
    std::string id_prefix;
    const char* key = "data";
    // Gives each entry of the list under that key to `add`.
    std::function<void(std::span<Choice>, const std::function<void(const Json&)>& add)> list;
  };

  PooledReply(const Call& call, GenerationRequest wanted, Shape shape)
      : Reply(call, std::move(wanted)), shape_(std::move(shape)) {}

 private:
  void stream(Choice& /*choice*/) override {}

  void finish() override {
    const Usage total = usage();
    std::string text;
    open_member({{"id", shape_.id_prefix + id()},
                 {"object", "list"},
                 {"created", std::time(nullptr)},
                 {"model", model()},
                 {"usage",
                  {{"prompt_tokens", total.prompt},
                   {"total_tokens", total.prompt},
                   {"completion_tokens", 0},
                   {"prompt_tokens_details", {{"cached_tokens", total.cached}}}}}},
                shape_.key, text);
    text += '[';
    shape_.list(choices(), [&](const Json& entry) {
      text.append(text.back() == '[' ? "" : ",").append(to_text(entry));
    });
    responder().send(200, std::move(text) + "]}");
  }

  void fail(int status, const std::string& message) override {
    responder().send(status, error_body(status, message));
  }

  Shape shape_;
};

}  // namespace isoline::api
