#include "api/requests/pooling_inputs.h"

#include "api/requests/conversation.h"
#include "api/requests/prompts.h"
#include "text/detokenizer.h"
#include "text/unicode.h"

namespace isoline::api {
namespace {

constexpr size_t kMaxRepeatedBytes = size_t{1} << 24U;

// Qwen3-Reranker's published recipe.
constexpr std::string_view kRerankerOpening =
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    "the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n"
    "<|im_start|>user\n";
constexpr std::string_view kRerankerEnding =
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
constexpr const char* kRerankerInstruction =
    "Given a web search query, retrieve relevant passages that answer the query";

// As sentence-transformers prepares a text.
std::string with_prompt(const models::Pooling& pooling, const std::optional<std::string>& name,
                        const std::string& text) {
  const bool is_known = name && pooling.prompts.contains(*name);
  const std::optional<std::string>& chosen = is_known ? name : pooling.default_prompt;
  const std::string whole = chosen ? pooling.prompts.at(*chosen) + text : text;
  return pooling.lowercases ? text::to_lower(whole) : whole;
}

// Shortens the longer first, as `tokenizers` does.
void truncate_pair(std::vector<TokenId>& first, std::vector<TokenId>& second, size_t room) {
  if (first.size() + second.size() <= room) return;
  const bool first_is_longer = first.size() > second.size();
  std::vector<TokenId>& shorter = first_is_longer ? second : first;
  shorter.resize(std::min(shorter.size(), room / 2));
  (first_is_longer ? first : second).resize(room - shorter.size());
}

void check_pools_texts(const models::Pooling& pooling) {
  if (pooling.is_by_token) reject("this model gives a result for each token; use /pooling");
}

class PairReader {
 public:
  PairReader(const JsonFields& body, const Service& service)
      : body_(body), service_(service), limit_(PromptReader(body, service, 0).limit()) {
    if (body.get<std::string>("truncation_side", "right") != "right")
      body.reject("truncation_side", "must be right for a pair of texts");
  }

  void add(const std::string& query, const std::string& document,
           GenerationRequest& request) const {
    const loading::ServedModel& model = service_.engine.model();
    const bool has_template = model.options().chat_template.has_value();
    if (has_template || is_qwen3_reranker() || !model.source().pooling->label_tokens.empty()) {
      request.prompts.push_back(as_prompt(query, document, has_template));
      return;
    }
    const text::PostProcessor::Pair& around = model.input_processor().tokenizer().pair_template();
    std::vector<TokenId> first = encode(query);
    std::vector<TokenId> second = encode(document);
    const size_t added = around.before.size() + around.between.size() + around.after.size();
    if (limit_ && *limit_ <= added)
      body_.reject("truncate_prompt_tokens", "leaves no room for text");
    if (limit_) truncate_pair(first, second, *limit_ - added);

    std::vector<TokenId>& prompt = request.prompts.emplace_back(around.before);
    for (const auto* part : std::array<const std::vector<TokenId>*, 4>{&first, &around.between,
                                                                       &second, &around.after})
      prompt.insert(prompt.end(), part->begin(), part->end());
    const std::optional<size_t> offset = around.first_of_second_type;
    request.second_texts.push_back(offset ? around.before.size() + first.size() + *offset
                                          : SIZE_MAX);
  }

 private:
  bool is_qwen3_reranker() const {
    return service_.engine.model().source().config.get("is_original_qwen3_reranker", false);
  }

  std::vector<TokenId> encode(std::string_view text) const {
    return encode_prompt(text, false, service_, limit_.has_value());
  }

  std::string escaped(std::string_view text) const {
    return service_.input_processor().escape(text);
  }

  std::string render(const std::string& query, std::string_view document, bool has_template) const {
    const auto instruction = body_.get<std::string>("instruction");
    if (has_template) {
      const Json messages = {{{"role", "query"}, {"content", escaped(query)}},
                             {{"role", "document"}, {"content", escaped(document)}}};
      const Json variables =
          instruction ? Json{{"instruction", escaped(*instruction)}} : Json::object();
      return service_.input_processor().chat_template().render(
          {.messages = &messages, .variables = &variables, .add_generation_prompt = false});
    }
    if (!is_qwen3_reranker()) return escaped(query + std::string(document));
    // vLLM's example has the client put the recipe around its texts.
    if (query.starts_with(kRerankerOpening))
      return fmt::format("{}{}{}", kRerankerOpening,
                         escaped(query.substr(kRerankerOpening.size()) + std::string(document)),
                         kRerankerEnding);
    return fmt::format("{}<Instruct>: {}\n<Query>: {}\n<Document>: {}{}", kRerankerOpening,
                       escaped(instruction.value_or(kRerankerInstruction)), escaped(query),
                       escaped(document), kRerankerEnding);
  }

  // Only the document is cut, since the prompt's end is where the model answers.
  std::vector<TokenId> as_prompt(const std::string& query, std::string document,
                                 bool has_template) const {
    if (query.starts_with(kRerankerOpening) && document.ends_with(kRerankerEnding))
      document.resize(document.size() - kRerankerEnding.size());
    std::vector<TokenId> prompt = encode(render(query, document, has_template));
    std::vector<TokenId> kept = prompt.size() > limit_.value_or(SIZE_MAX)
                                    ? encode(escaped(document))
                                    : std::vector<TokenId>();
    while (prompt.size() > limit_.value_or(SIZE_MAX)) {
      if (kept.empty()) body_.reject("truncate_prompt_tokens", "leaves no room for the document");
      kept.resize(kept.size() - std::min(kept.size(), prompt.size() - *limit_));
      document = text::decode(service_.input_processor().tokenizer(), kept, false);
      prompt = encode(render(query, document, has_template));
    }
    return prompt;
  }

  const JsonFields& body_;
  const Service& service_;
  std::optional<size_t> limit_;
};

}  // namespace

const models::Pooling& pooling_of(const Service& service) {
  const std::optional<models::Pooling>& pooling = service.engine.model().source().pooling;
  if (!pooling) reject("this model generates text; for embeddings, start it with --runner pooling");
  return *pooling;
}

GenerationRequest read_pooled_inputs(const JsonFields& body, const Service& service,
                                     bool is_by_token) {
  const models::Pooling& pooling = pooling_of(service);
  if (!is_by_token) check_pools_texts(pooling);
  const auto name = body.get<std::string>("prompt_name");
  if (name && !pooling.prompts.contains(*name))
    body.reject("prompt_name", "is not among the checkpoint's prompts");
  GenerationRequest request;
  read_scheduling(body, request);
  request.is_by_token = is_by_token;
  const PromptReader reader(body, service, 0);
  if (body.has("messages")) {
    reader.read_into(Conversation(body, service).prompt, request);
  } else {
    request.prompts = reader.read("input", kMaxPooledInputs,
                                  std::bind_front(with_prompt, std::cref(pooling), name));
  }
  return request;
}

GenerationRequest read_scored_texts(const JsonFields& body, std::span<const std::string> queries,
                                    std::span<const std::string> documents,
                                    const Service& service) {
  const models::Pooling& pooling = pooling_of(service);
  check_pools_texts(pooling);
  if (pooling.labels.size() > 1)
    reject("this model has {} labels, and a score needs one", pooling.labels.size());
  if (queries.empty() || documents.empty()) reject("there must be a query and a document");
  if (queries.size() > 1 && queries.size() != documents.size())
    reject("there must be one query, or one for each document");
  if (documents.size() > kMaxPooledInputs)
    reject("there are more than {} documents", kMaxPooledInputs);
  for (const char* key : {"max_tokens_per_query", "max_tokens_per_doc"}) {
    if (body.get<size_t>(key, 0) > 0)
      body.reject(key, "is not supported; use truncate_prompt_tokens");
  }

  GenerationRequest request;
  read_scheduling(body, request);
  // The engine will refuse a prompt that is too long, so the rest need not be read.
  const auto may_go_on = [&] {
    return request.prompts.empty() || request.prompts.back().size() <= service.max_model_len();
  };
  if (!pooling.labels.empty()) {
    const size_t shared = (queries.size() == 1 ? queries[0].size() : 0) +
                          body.get<std::string>("instruction", "").size();
    if (shared * documents.size() > kMaxRepeatedBytes)
      reject(
          "the query and the instruction, once for each document, are over the limit of {} bytes",
          kMaxRepeatedBytes);
    const PairReader reader(body, service);
    for (size_t i = 0; i < documents.size() && may_go_on(); ++i)
      reader.add(queries[i % queries.size()], documents[i], request);
    return request;
  }
  const PromptReader reader(body, service, 0);
  for (const auto& [name, texts] : {std::pair("query", queries), {"document", documents}}) {
    for (size_t i = 0; i < texts.size() && may_go_on(); ++i)
      request.prompts.push_back(reader.encode(with_prompt(pooling, name, texts[i]), true));
  }
  return request;
}

}  // namespace isoline::api
