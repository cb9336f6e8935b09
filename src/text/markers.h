#pragma once

#include <array>
#include <string_view>

namespace isoline::text {

inline constexpr std::string_view kThinkOpen = "<think>";
inline constexpr std::string_view kThinkClose = "</think>";
// What follows kThinkClose in a constrained reply, and is then no part of the content.
inline constexpr std::string_view kThinkGap = "\n\n";

// The tokens that give a reply its structure. They count as text even where a tokenizer calls them
// special.
inline constexpr std::array<std::string_view, 9> kMarkers{
    kThinkOpen, kThinkClose, "<tool_call>",         "</tool_call>",     "[TOOL_CALLS]",
    "[ARGS]",   "[CALL_ID]", "<|tool_call_start|>", "<|tool_call_end|>"};

}  // namespace isoline::text
