#pragma once

#include <array>
#include <string_view>

namespace isoline::text {

// How a family of models sets its reasoning apart.
struct ReasoningFormat {
  std::string_view names;  // For --reasoning-parser, separated by spaces.
  std::string_view open = "<think>";
  std::string_view close = "</think>";
  std::string_view answer_open;  // Harmony's, in which every part of a reply has a header.
  bool is_assumed = false;       // A free reply is reasoning until it says otherwise, as in vLLM.
  // Its replies cannot be read unless they are parsed, so a template that has it needs no flag.
  bool is_mandatory = false;

  bool is_harmony() const { return !answer_open.empty(); }
};

inline constexpr std::array kReasoningFormats{
    ReasoningFormat{.names = "qwen3 deepseek_r1 glm45 glm47 kimi_k2 minimax_m2",
                    .is_assumed = true},
    ReasoningFormat{.names = "deepseek_v3"},
    ReasoningFormat{.names = "mistral", .open = "[THINK]", .close = "[/THINK]"},
    ReasoningFormat{.names = "gemma4",
                    .open = "<|channel>thought\n",
                    .close = "<channel|>",
                    .is_mandatory = true},
    ReasoningFormat{.names = "openai_gptoss",
                    .open = "<|channel|>analysis<|message|>",
                    .close = "<|end|><|start|>assistant",
                    .answer_open = "<|channel|>final<|message|>",
                    .is_mandatory = true},
};
inline constexpr const ReasoningFormat& kThinkTags = kReasoningFormats.front();

// What may follow the reasoning in a constrained reply, and is then no part of the content.
inline constexpr std::string_view kThinkGap = "\n\n";

// The tokens that give a reply its structure. They count as text even where a tokenizer calls them
// special.
inline constexpr auto kMarkers = std::to_array<std::string_view>({
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",  //
    "[THINK]",
    "[/THINK]",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",  // Mistral
    "<|tool_call_start|>",
    "<|tool_call_end|>",  // LFM2
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|\"|>",  // Gemma 4
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",  // GLM
    "<minimax:tool_call>",
    "</minimax:tool_call>",
    "<|tool_call|>",  //
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    "<|tool_call_begin|>",           // Kimi
    "<|tool_call_argument_begin|>",  //
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",  // DeepSeek
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
});

// Likewise, but only in a tokenizer that has the first, since others end a turn with some of them.
// They also delimit messages, so in a message's text they are never tokens.
inline constexpr auto kHarmonyMarkers = std::to_array<std::string_view>(
    {"<|channel|>", "<|start|>", "<|end|>", "<|message|>", "<|constrain|>"});
inline constexpr std::string_view kHarmonyCallEnd = "<|call|>";

}  // namespace isoline::text
