#pragma once

#include "cli/flags/flag.h"
#include "engine/options.h"

namespace isoline::cli {

inline constexpr size_t kMaxLength = size_t{1} << 24U;
inline constexpr size_t kMaxThreads = 1024;
inline constexpr size_t kMaxSequences = size_t{1} << 16U;

inline constexpr const char* kOneWayToSplit =
    "ranks always share heads and channels, in every expert too, and the split cannot change a "
    "result";

// The model and how to run it: the flags that every command shares.
Flags engine_flags(engine::Options& options);

// Fails if the command line named no model, or its flags for adapters disagree.
void require_model(engine::Options& options);

// Parses --dtype's value. None stands for `auto`.
std::optional<DType> parse_dtype(const std::string& text);

}  // namespace isoline::cli
