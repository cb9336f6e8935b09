#include <cmath>
#include <ctime>

#include "api/handlers/handlers.h"
#include "api/handlers/pooled_reply.h"
#include "api/requests/pooling_inputs.h"
#include "base/json.h"

namespace isoline::api {
namespace {

struct Encoding {
  size_t width;  // The model's.
  size_t dimensions;
  bool normalize;
  bool as_base64;
};

Encoding read_encoding(const JsonFields& body, const models::Pooling& pooling, size_t width) {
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
  return {width, dimensions, body.get("use_activation", body.get("normalize", pooling.normalize)),
          format == "base64"};
}

std::vector<float> shortened(std::vector<float> values, const Encoding& encoding) {
  values.resize(encoding.dimensions);
  double squares = 0;
  for (const double value : values) squares += value * value;
  if (encoding.normalize && squares > 0) {
    for (float& value : values) value = static_cast<float>(value / std::sqrt(squares));
  }
  return values;
}

std::string in_base64(std::span<const std::vector<float>> vectors) {
  std::vector<float> values;
  for (const std::vector<float>& each : vectors)
    values.insert(values.end(), each.begin(), each.end());
  return to_base64({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
}

// `key` holds each vector, in an entry that is an `object`.
void send_vectors(const Call& call, const char* id_prefix, const char* object, const char* key,
                  bool is_by_token) {
  const models::Pooling& pooling = pooling_of(call.service);
  const loading::Pooler& pooler = call.service.engine.model().pooler();
  Encoding encoding = read_encoding(call.body, pooling, pooler.width());
  const bool activates = !pooling.labels.empty() && std::exchange(encoding.normalize, false);

  GenerationRequest request = read_pooled_inputs(call.body, call.service, is_by_token);
  // The whole vector, and its text in a buffer that is growing.
  request.embedding_bytes =
      encoding.width * sizeof(float) + encoding.dimensions * (encoding.as_base64 ? 12 : 44);
  if (is_by_token) {
    size_t longest = 1;
    for (const auto& prompt : request.prompts) longest = std::max(longest, prompt.size());
    request.embedding_bytes *= 2 * longest;
  }
  const auto list = [=, &pooler](auto choices, const auto& add) {
    for (Choice& choice : choices) {
      std::vector<std::vector<float>> vectors;
      for (size_t i = 0; i < choice.embedding.size(); i += encoding.width) {
        const float* first = &choice.embedding[i];
        std::vector<float> own(first, first + encoding.width);
        vectors.push_back(shortened(activates ? pooler.activate(own) : own, encoding));
      }
      Json data = encoding.as_base64 ? Json(in_base64(vectors))
                                     : (is_by_token ? Json(vectors) : Json(vectors.front()));
      add({{"index", choice.index}, {"object", object}, {key, std::move(data)}});
    }
  };
  std::make_shared<PooledReply>(call, std::move(request),
                                PooledReply::Shape{id_prefix, "data", list})
      ->start();
}

}  // namespace

void embed(const Call& call) {
  if (!pooling_of(call.service).labels.empty())
    reject("this model is a classifier or a reranker; use /classify, /score or /rerank");
  send_vectors(call, "embd-", "embedding", "embedding", /*is_by_token=*/false);
}

void pool(const Call& call) {
  const models::Pooling& pooling = pooling_of(call.service);
  const std::string by_text = pooling.labels.empty() ? "embed" : "classify";
  const std::string by_token = "token_" + by_text;
  const std::string task = call.body.get("task", pooling.is_by_token ? by_token : by_text);
  if (task != by_text && task != by_token)
    call.body.reject("task", fmt::format("must be {} or {} for this model", by_text, by_token));
  send_vectors(call, "pool-", "pooling", "data", task == by_token);
}

}  // namespace isoline::api
