#include <algorithm>
#include <cmath>
#include <numeric>

#include "api/handlers/handlers.h"
#include "api/handlers/pooled_reply.h"
#include "api/requests/pooling_inputs.h"

namespace isoline::api {
namespace {

constexpr size_t kBytesPerScoredValue = 48;

using Scores = std::function<std::vector<float>(std::span<const Choice>)>;

float cosine(std::span<const float> a, std::span<const float> b) {
  const auto dot = [](std::span<const float> x, std::span<const float> y) {
    return std::inner_product(x.begin(), x.end(), y.begin(), 0.0, std::plus(),
                              std::multiplies<double>());
  };
  const double lengths = std::sqrt(dot(a, a) * dot(b, b));
  return lengths > 0 ? static_cast<float>(dot(a, b) / lengths) : 0;
}

// From a classifier's logits to what the request wants.
auto activation_of(const Call& call) {
  const bool is_wanted = call.body.get("use_activation", pooling_of(call.service).normalize);
  return [is_wanted, &pooler = call.service.engine.model().pooler()](const Choice& choice) {
    return is_wanted ? pooler.activate(choice.embedding) : choice.embedding;
  };
}

Scores scoring(const Call& call, size_t queries) {
  const bool compares = pooling_of(call.service).labels.empty();
  return [=, activate = activation_of(call)](std::span<const Choice> choices) {
    std::vector<float> scores;
    for (const Choice& choice : choices.subspan(compares ? queries : 0)) {
      scores.push_back(compares
                           ? cosine(choices[scores.size() % queries].embedding, choice.embedding)
                           : activate(choice).front());
    }
    return scores;
  };
}

// Cohere's clients may wrap a document as {"text": ...}.
std::vector<std::string> texts_under(const JsonFields& body,
                                     std::initializer_list<const char*> keys) {
  const auto* key = std::ranges::find_if(keys, [&](const char* name) { return body.has(name); });
  if (key == keys.end()) body.reject(*keys.begin(), "is missing");
  const Json& given = *body.find(*key);
  if (!given.is_array() || given.empty() || !given.front().is_object())
    return body.list<std::string>(*key);
  std::vector<std::string> texts;
  for (const JsonFields& document : body.list<JsonFields>(*key))
    texts.push_back(document.require<std::string>("text"));
  return texts;
}

void start_scoring(const Call& call, GenerationRequest request, PooledReply::Shape shape) {
  request.embedding_bytes = call.service.engine.model().pooler().width() * kBytesPerScoredValue;
  std::make_shared<PooledReply>(call, std::move(request), std::move(shape))->start();
}

}  // namespace

void score(const Call& call) {
  const std::vector queries = texts_under(call.body, {"queries", "text_1", "data_1"});
  const std::vector documents = texts_under(call.body, {"documents", "text_2", "data_2", "items"});
  GenerationRequest request = read_scored_texts(call.body, queries, documents, call.service);
  const auto list = [scores = scoring(call, queries.size())](auto choices, const auto& add) {
    for (size_t index = 0; const float value : scores(choices))
      add({{"index", index++}, {"object", "score"}, {"score", value}});
  };
  start_scoring(call, std::move(request), {"score-", "data", list});
}

void rerank(const Call& call) {
  const auto query = call.body.require<std::string>("query");
  std::vector documents = texts_under(call.body, {"documents"});
  GenerationRequest request = read_scored_texts(call.body, {&query, 1}, documents, call.service);
  const auto top = call.body.get<size_t>("top_n", 0);
  const auto list = [top, scores = scoring(call, 1), texts = std::move(documents)](
                        auto choices, const auto& add) {
    const std::vector<float> values = scores(choices);
    std::vector<size_t> order(values.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](size_t index) { return values[index]; });
    if (top > 0 && top < order.size()) order.resize(top);
    for (const size_t index : order) {
      add({{"index", index},
           {"document", {{"text", texts[index]}, {"multi_modal", nullptr}}},
           {"relevance_score", values[index]}});
    }
  };
  start_scoring(call, std::move(request), {"rerank-", "results", list});
}

void classify(const Call& call) {
  const std::vector<std::string>& labels = pooling_of(call.service).labels;
  if (labels.empty()) reject("this model has no head for classification");
  const auto list = [&labels, activate = activation_of(call)](auto choices, const auto& add) {
    for (const Choice& choice : choices) {
      const std::vector<float> scores = activate(choice);
      add({{"index", choice.index},
           {"label", labels[std::ranges::max_element(scores) - scores.begin()]},
           {"probs", scores},
           {"num_classes", labels.size()}});
    }
  };
  start_scoring(call, read_pooled_inputs(call.body, call.service), {"classify-", "data", list});
}

}  // namespace isoline::api
