#pragma once

#include "api/requests/requests.h"

// Reads what a request gives to an embedding model, a classifier or a reranker.
namespace isoline::api {

inline constexpr size_t kMaxPooledInputs = 2048;

// Throws unless the model pools.
const models::Pooling& pooling_of(const Service& service);

// `input`, or `messages`. A text gets the checkpoint's prompt that the request names.
GenerationRequest read_pooled_inputs(const JsonFields& body, const Service& service,
                                     bool is_by_token = false);

// For a cross-encoder, a prompt for each pair: one query goes with every document, or each with its
// own. For an embedding model, the queries and then the documents.
GenerationRequest read_scored_texts(const JsonFields& body, std::span<const std::string> queries,
                                    std::span<const std::string> documents, const Service& service);

}  // namespace isoline::api
