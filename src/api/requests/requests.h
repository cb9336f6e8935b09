#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "api/call.h"
#include "text/reply_parser.h"

// Reads the bodies of OpenAI's and vLLM's requests.
namespace isoline::api {

inline constexpr size_t kMaxChoices = 1024;  // Prompts times n.

// What to compute, and how to report it.
struct GenerationRequest {
  std::vector<std::vector<TokenId>> prompts;
  std::vector<loading::PlacedEncoderInput> encoder_inputs;  // In the one prompt of a conversation.
  bool is_by_token = false;
  std::vector<size_t> second_texts;  // By prompt, if each is a pair; see engine::Request.
  size_t n = 1;
  loading::SamplingParams params;
  int64_t priority = 0;
  std::string cache_salt;
  std::vector<TokenId> resumed;
  bool hands_over = false;  // Another server is to decode it.

  bool stream = false;
  size_t stream_interval = 1;
  bool final_usage = false;
  bool continuous_usage = false;
  bool return_token_ids = false;
  bool tokens_as_ids = false;
  std::vector<std::string> echoes;  // By prompt, if its reply starts with it.

  size_t embedding_bytes = 0;  // What each takes, until it has been sent.

  text::ReplyFormat format;
  bool include_reasoning = true;
  bool names_tool = false;  // tool_choice does.
  std::set<std::string> custom_tools;

  size_t choices() const { return prompts.size() * n; }
  const std::vector<TokenId>& prompt_of(size_t choice) const { return prompts[choice / n]; }
  size_t prompt_tokens() const;  // Each prompt counts once.
  engine::Request choice(size_t index, engine::AdapterPtr adapter) const;
};

GenerationRequest read_completion(const JsonFields& given, const Service& service);
GenerationRequest read_chat_completion(const JsonFields& given, const Service& service);
// The fields that bear on the queue and the cache, which embeddings have too.
void read_scheduling(const JsonFields& body, GenerationRequest& request);

}  // namespace isoline::api
