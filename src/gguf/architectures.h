#pragma once

#include "gguf/decoder.h"

namespace isoline::gguf {

// Fills the config and the catalog. Fails for an architecture that is not known.
void import_language_model(Import& file, const JsonFields& metadata);

// Each completes what Decoder has begun, and returns the model_type.
using Architecture = const char*(Decoder& model);
Architecture bert, deepseek2, gemma3, gemma4, mistral4, modernbert, qwen35, qwen3next, qwen4exp;

// Does nothing unless the file has that head.
void read_qwen3_reranker(Decoder& model);

}  // namespace isoline::gguf
