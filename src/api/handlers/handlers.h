#pragma once

#include "api/call.h"

// Each answers one kind of request in its API's shape, now or later, or throws.
namespace isoline::api {

void complete(const Call& call);
void chat(const Call& call);
void generate(const Call& call);
void render_completion(const Call& call);
void render_chat(const Call& call);

void embed(const Call& call);
void pool(const Call& call);
void classify(const Call& call);
void score(const Call& call);
void rerank(const Call& call);

void create_response(const Call& call);
void count_response_tokens(const Call& call);
void render_response(const Call& call);
void get_response(const Call& call);
void cancel_response(const Call& call);
void delete_response(const Call& call);

void create_message(const Call& call);
void count_message_tokens(const Call& call);

void load_adapter(const Call& call);
void unload_adapter(const Call& call);

void tokenize(const Call& call);
void detokenize(const Call& call);
void describe_tokenizer(const Call& call);

}  // namespace isoline::api
