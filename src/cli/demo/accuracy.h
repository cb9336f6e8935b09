#pragma once

#include <string>

#include "cli/demo/options.h"
#include "cli/loaded_adapters.h"
#include "verify/expected_outputs.h"

namespace isoline::cli::demo {

// Both print what inference_demo prints. A failure also says which op first drifted. As they use
// only the first prompt, they use only the first adapter.

// Throws an Error if the tokens differ.
void check_tokens(loading::Executor& executor, const Options& options, const verify::Tokens& prompt,
                  const LoadedAdapters& adapters);

// Returns whether the logits agree.
bool check_logits(loading::Executor& executor, const Options& options, const verify::Tokens& prompt,
                  const LoadedAdapters& adapters);

// Such as ['To be', "it's"].
std::string python_list(const std::vector<std::string>& texts);

}  // namespace isoline::cli::demo
