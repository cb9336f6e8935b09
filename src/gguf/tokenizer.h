#pragma once

#include <vector>

#include "base/json_fields.h"

// The tokenizer's part of the metadata, as the files that transformers keeps it in.
namespace isoline::gguf {

bool has_tokenizer(const JsonFields& metadata);
bool has_word_pieces(const JsonFields& metadata);
// tokenizer.json; or for word pieces, vocab.txt.
Json tokenizer_file(const JsonFields& metadata);
std::string vocabulary_file(const JsonFields& metadata);
Json tokenizer_config(const JsonFields& metadata);
// Those that the file names, and those that llama.cpp knows by their text.
std::vector<size_t> end_tokens(const JsonFields& metadata);

}  // namespace isoline::gguf
