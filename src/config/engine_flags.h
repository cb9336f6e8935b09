#pragma once

#include "config/flag.h"
#include "loading/options.h"

namespace isoline::config {

inline constexpr size_t kMaxLength = size_t{1} << 24U;
inline constexpr size_t kMaxThreads = 1024;
inline constexpr size_t kMaxSequences = size_t{1} << 16U;

inline constexpr const char* kOneWayToSplit =
    "ranks always share heads and channels, in every expert too, and the split cannot change a "
    "result";

// The model and how to run it: the flags that every command shares.
Flags engine_flags(loading::Options& options);

// Applies VLLM_LOGGING_LEVEL.
void read_log_level();

// Fails if the command line named no model, or its flags for adapters disagree.
void require_model(loading::Options& options);

// Parses --dtype's value. None stands for `auto`.
std::optional<DType> parse_dtype(const std::string& text);

}  // namespace isoline::config
