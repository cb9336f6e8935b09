#pragma once

#include "base/files.h"

namespace isoline::text {

inline constexpr const char* kTiktokenFile = "tiktoken.model";

// What tokenizer.json would hold for Kimi's checkpoints, which have only the ranks of their tokens.
// `config` is tokenizer_config.json, which names the special ones.
JsonFields read_tiktoken_file(const Files& files, const JsonFields& config);

}  // namespace isoline::text
