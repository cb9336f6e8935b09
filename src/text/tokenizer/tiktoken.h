#pragma once

#include "base/files.h"

namespace isoline::text {

inline constexpr const char* kTiktokenFile = "tiktoken.model";

// What tokenizer.json would hold for Kimi's checkpoints, which have only the ranks of their tokens.
// `config` is tokenizer_config.json, which names the special ones.
JsonFields read_tiktoken_file(const Files& files, const JsonFields& config);

// Kimi's rule for words is o200k's, but runs of Han characters stand alone.
std::string kimi_pattern();

}  // namespace isoline::text
