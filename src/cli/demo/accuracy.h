#pragma once

#include <string>

#include "cli/demo/options.h"
#include "engine/runtime.h"
#include "verify/expected_outputs.h"

namespace isoline::cli::demo {

// Both print what inference_demo prints. A failure also says which op first drifted.

// Throws an Error if the tokens differ.
void check_tokens(engine::Runtime& runtime, const Options& options, const verify::Tokens& prompt);

// Returns whether the logits agree.
bool check_logits(engine::Runtime& runtime, const Options& options, const verify::Tokens& prompt);

// Such as ['To be', "it's"].
std::string python_list(const std::vector<std::string>& texts);

}  // namespace isoline::cli::demo
