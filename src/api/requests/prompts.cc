#include "api/requests/prompts.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"

namespace isoline::api {

PromptReader::PromptReader(const JsonFields& body, const Service& service, size_t reserved)
    : body_(body), service_(service) {
  const bool embeds = service.engine.model().source().pooling.has_value();
  const auto side = body.get<std::string>("truncation_side", embeds ? "right" : "left");
  if (side != "left" && side != "right") body.reject("truncation_side", "must be left or right");
  keeps_start_ = side == "right";

  const auto limit = body.get<int64_t>("truncate_prompt_tokens");
  const size_t room = service.max_model_len();
  if (limit && *limit != -1 && (*limit < 1 || std::cmp_greater(*limit, room))) {
    body.reject("truncate_prompt_tokens", fmt::format("must be -1, or between 1 and {}", room));
  }
  if (limit) limit_ = *limit != -1 ? *limit : room - (reserved < room ? reserved : 1);
}

std::vector<TokenId> encode_prompt(std::string_view text, bool add_special, const Service& service,
                                   bool is_truncated) {
  // The error gives the exact count only if that is cheap to find.
  constexpr size_t kCountedBytes = size_t{1} << 20U;
  const size_t excess = text.size() <= kCountedBytes ? 100'000 : 0;
  const size_t most = (is_truncated ? kMaxRequestValues : excess) + service.max_model_len();
  auto tokens = service.input_processor().tokenizer().encode_within(text, add_special, most);
  if (tokens) return *std::move(tokens);
  throw InputError(fmt::format("This model's maximum context length is {} tokens. The prompt has "
                               "more than {} tokens.",
                               service.max_model_len(), most),
                   "prompt");
}

std::vector<TokenId> PromptReader::encode(std::string_view text, bool add_special) const {
  std::vector<TokenId> tokens = encode_prompt(text, add_special, service_, limit_.has_value());
  // An embedding is read at the special token that ends its text.
  const std::vector<TokenId> frame = service_.input_processor().tokenizer().encode("", add_special);
  const auto unlike = std::mismatch(frame.rbegin(), frame.rend(), tokens.rbegin(), tokens.rend());
  return truncated(std::move(tokens), unlike.first - frame.rbegin());
}

void PromptReader::read_into(const loading::MultiModalText& prompt,
                             GenerationRequest& request) const {
  // A template writes its own BOS.
  std::vector<TokenId> tokens = encode(prompt.text, body_.get("add_special_tokens", false));
  request.encoder_inputs = prompt.expand(tokens);
  if (tokens.size() > limit_.value_or(SIZE_MAX)) {
    body_.reject("truncate_prompt_tokens", "cannot shorten a prompt that has images or videos");
  }
  request.prompts = {std::move(tokens)};
}

std::vector<TokenId> PromptReader::truncated(std::vector<TokenId> tokens,
                                             size_t kept_at_end) const {
  if (!limit_ || tokens.size() <= *limit_) return tokens;
  // An encoder reads its text at the token that opens it.
  const size_t opening = models::is_text_encoder(service_.engine.model().source().config) ? 1 : 0;
  const size_t kept_at_start = keeps_start_ ? *limit_ - std::min(*limit_, kept_at_end) : opening;
  const auto cut = tokens.begin() + static_cast<ptrdiff_t>(kept_at_start);
  tokens.erase(cut, cut + static_cast<ptrdiff_t>(tokens.size() - *limit_));
  tokens.shrink_to_fit();
  return tokens;
}

std::vector<std::vector<TokenId>> PromptReader::read(const char* key, size_t most,
                                                     const Edit& edit) const {
  const Json* field = body_.find(key);
  if (field == nullptr) body_.reject(key, "is missing");
  const bool add_special = body_.get("add_special_tokens", true);
  const auto read_one = [&](const Json& prompt) {
    if (prompt.is_string() && edit) return encode(edit(prompt), add_special);
    if (prompt.is_string()) return encode(prompt.get_ref<const std::string&>(), add_special);
    if (!prompt.is_array())
      body_.reject(key, "must be a text, a list of token ids, or a list of either");
    std::vector<TokenId> tokens;
    for (const Json& token : prompt) tokens.push_back(body_.convert<TokenId>(token, key));
    return truncated(std::move(tokens), 0);
  };
  if (field->is_array() && field->empty()) body_.reject(key, "is empty");
  if (!field->is_array() || field->front().is_number()) return {read_one(*field)};
  if (field->size() > most) {
    body_.reject(key, fmt::format("lists {} prompts; the limit is {}", field->size(), most));
  }
  std::vector<std::vector<TokenId>> prompts;
  for (const Json& prompt : *field) {
    prompts.push_back(read_one(prompt));
    // The engine will refuse this one, so the rest need not be read.
    if (prompts.back().size() > service_.max_model_len()) break;
  }
  return prompts;
}

}  // namespace isoline::api
