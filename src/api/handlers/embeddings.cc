#include <openssl/evp.h>

#include <cmath>
#include <ctime>

#include "api/errors.h"
#include "api/handlers/choices.h"
#include "api/handlers/handlers.h"
#include "api/reply.h"
#include "api/requests/conversation.h"
#include "api/requests/prompts.h"
#include "base/json.h"

namespace isoline::api {
namespace {

struct Encoding {
  size_t width;  // The model's.
  size_t dimensions;
  bool normalize;
  bool as_base64;
};

Encoding read_encoding(const JsonFields& body, const loading::ModelSource& source) {
  const graph::Graph& graph = source.model.graph;
  const size_t width = graph.values[graph.logits].width;
  const auto format = body.get<std::string>("encoding_format", "float");
  if (format != "float" && format != "base64")
    body.reject("encoding_format", "must be float or base64");
  if (body.get<std::string>("embed_dtype", "float32") != "float32")
    body.reject("embed_dtype", "must be float32");
  if (body.get<std::string>("endianness", "little") == "big")
    body.reject("endianness", "must be little");
  const size_t dimensions = body.get("dimensions", width);
  if (dimensions < 1 || dimensions > width)
    body.reject("dimensions", fmt::format("must be between 1 and {}", width));
  return {width, dimensions,
          body.get("use_activation", body.get("normalize", source.pooling->normalize)),
          format == "base64"};
}

Json encode(std::vector<float> values, const Encoding& encoding) {
  values.resize(encoding.dimensions);
  double squares = 0;
  for (const double value : values) squares += value * value;
  if (encoding.normalize && squares > 0) {
    for (float& value : values) value = static_cast<float>(value / std::sqrt(squares));
  }
  if (!encoding.as_base64) return values;
  const size_t bytes = values.size() * sizeof(float);
  std::string text((bytes + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                  reinterpret_cast<const unsigned char*>(values.data()), static_cast<int>(bytes));
  return text;
}

class EmbeddingReply final : public Reply {
 public:
  EmbeddingReply(const Call& call, GenerationRequest wanted, const Encoding& encoding)
      : Reply(call, std::move(wanted)), encoding_(encoding) {}

 private:
  void stream(Choice& /*choice*/) override {}

  void finish() override {
    const Usage total = usage();
    std::string text;
    open_member({{"id", "embd-" + id()},
                 {"object", "list"},
                 {"created", std::time(nullptr)},
                 {"model", model()},
                 {"usage",
                  {{"prompt_tokens", total.prompt},
                   {"total_tokens", total.prompt},
                   {"completion_tokens", 0},
                   {"prompt_tokens_details", {{"cached_tokens", total.cached}}}}}},
                "data", text);
    for (Choice& choice : choices()) {
      text += choice.index == 0 ? '[' : ',';
      text += to_text({{"index", choice.index},
                       {"object", "embedding"},
                       {"embedding", encode(std::move(choice.embedding), encoding_)}});
    }
    responder().send(200, std::move(text) + "]}");
  }

  void fail(int status, const std::string& message) override {
    responder().send(status, error_body(status, message));
  }

  Encoding encoding_;
};

}  // namespace

void embed(const Call& call) {
  constexpr size_t kMaxInputs = 2048;
  const loading::ModelSource& source = call.service.engine.executor().source();
  if (!source.pooling)
    reject("this model generates text; for embeddings, start it with --runner pooling");
  const Encoding encoding = read_encoding(call.body, source);
  GenerationRequest request;
  // The whole vector, and its text in a buffer that is growing.
  request.embedding_bytes =
      encoding.width * sizeof(float) + encoding.dimensions * (encoding.as_base64 ? 12 : 44);
  read_scheduling(call.body, request);
  const PromptReader reader(call.body, call.service, 0);
  if (call.body.has("messages")) {
    reader.read_into(Conversation(call.body, call.service).prompt, request);
  } else {
    request.prompts = reader.read("input", kMaxInputs);
  }
  std::make_shared<EmbeddingReply>(call, std::move(request), encoding)->start();
}

}  // namespace isoline::api
