#pragma once

#include <initializer_list>

#include "cli/command.h"
#include "engine/options.h"

namespace isoline::cli {

inline constexpr size_t kMaxLength = size_t{1} << 24U;
inline constexpr size_t kMaxSequences = size_t{1} << 16U;

inline constexpr const char* kOneProcess =
    "one process uses all the cores, and the split cannot change a result";

// The model and how to run it: the flags that every command shares.
Flags engine_flags(engine::Options& options);

// Fails if the command line named no model.
void require_model(const engine::Options& options);

// Parses --dtype's value. None stands for `auto`.
std::optional<DType> parse_dtype(const std::string& text);

// Accepts a flag that cannot change a result, and logs that it has no effect and why.
Flag moot_flag(const std::string& name, std::string value, const std::string& reason);

// Names a flag that is known but cannot be honoured, and stops with the reason.
Flag refused_flag(const std::string& name, std::string value, const std::string& reason);

Flags join(std::initializer_list<Flags> tables);

}  // namespace isoline::cli
