#pragma once

#include "api/reply.h"

namespace isoline::api {

// A reply of one choice, as the Responses and Messages APIs see it: a row of blocks, each of
// reasoning, text or one call. Streamed or whole, it is made by the same calls.
class BlockReply : public Reply {
 public:
  using Reply::Reply;

 protected:
  using Kind = text::ReplyPart::Kind;

  struct Block {
    Kind kind;  // A call is kArguments.
    size_t index;
    std::string id;
    std::string tool;
    std::string text;
    bool is_cut = false;  // By the limit on tokens.
  };

  virtual void begin() {}  // With the first token.
  virtual void open(const Block& block) = 0;
  virtual void extend(const Block& block, const std::string& text) = 0;
  virtual void close(const Block& block) = 0;
  virtual void end(const Choice& choice) = 0;

  // Sends the event, under its `type`, if the reply is streamed.
  void emit(const Json& event);

 private:
  void stream(Choice& choice) final;
  void finish() final;

  std::optional<Block> block_;
};

}  // namespace isoline::api
