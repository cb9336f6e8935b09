#pragma once

#include <vector>

#include "api/requests/requests.h"

namespace isoline::api {

// A text far too long for the model is refused without being tokenized to its end, unless it is
// going to be truncated.
std::vector<TokenId> encode_prompt(std::string_view text, bool add_special, const Service& service,
                                   bool is_truncated = false);

// Turns a request's texts into tokens, and cuts them short if it asks for that.
class PromptReader {
 public:
  // `reserved` is the room that truncate_prompt_tokens = -1 leaves for the reply.
  PromptReader(const JsonFields& body, const Service& service, size_t reserved);

  std::vector<TokenId> encode(std::string_view text, bool add_special) const;
  // Makes a conversation the request's one prompt.
  void read_into(const loading::MultiModalText& prompt, GenerationRequest& request) const;
  // From a text or a list of token ids, or a list of up to `most` of either.
  // Each text goes through `edit` first.
  using Edit = std::function<std::string(const std::string&)>;
  std::vector<std::vector<TokenId>> read(const char* key, size_t most, const Edit& edit = {}) const;

  std::optional<size_t> limit() const { return limit_; }  // To which a prompt is cut.

 private:
  std::vector<TokenId> truncated(std::vector<TokenId> tokens, size_t kept_at_end) const;

  const JsonFields& body_;
  const Service& service_;
  std::optional<size_t> limit_;
  bool keeps_start_;
};

}  // namespace isoline::api
