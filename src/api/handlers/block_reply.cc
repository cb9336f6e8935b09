#include "api/handlers/block_reply.h"

#include "base/json.h"

namespace isoline::api {

void BlockReply::emit(const Json& event) {
  if (request().stream) responder().send_named_event(event["type"], to_text(event));
}

void BlockReply::stream(Choice& choice) {
  if (choice.is_first_part) begin();
  for (const auto& [kind, text] : choice.parts) {
    const bool is_call = kind == Kind::kCall;
    if (!block_ || is_call || kind != block_->kind) {
      if (block_) close(*block_);
      block_ = Block{is_call ? Kind::kArguments : kind, block_ ? block_->index + 1 : 0,
                     random_hex(), is_call ? text : ""};
      open(*block_);
    }
    if (is_call) continue;
    block_->text += text;
    extend(*block_, text);
  }
}

void BlockReply::finish() {
  if (!request().stream) stream(choices().front());
  if (block_) {
    block_->is_cut = !choices().front().stopped();
    close(*block_);
  }
  end(choices().front());
  if (request().stream) responder().end_events();
}

}  // namespace isoline::api
