#pragma once

#include <array>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fields.h"
#include "text/grammar/json_schema.h"

namespace isoline::text {

inline constexpr size_t kMaxToolNameBytes = 256;

// How a family of models writes tool calls. The parser and the grammar both follow from this.
//
// One call is: open NAME middle ARGUMENTS close. A reply's calls are joined by `separator`, and
// stand between `list_open` and `list_close`.
struct CallFormat {
  std::string_view names;  // For --tool-call-parser, separated by spaces.
  std::string_view list_open;
  std::string_view open;
  std::string_view middle;
  grammar::Notation arguments = grammar::Notation::kObject;
  grammar::ParameterTags tags;
  std::string_view close;
  std::string_view separator;
  std::string_view list_close;

  // What some models write for the first call's opening, and after the last call.
  std::string_view other_open;
  std::string_view other_close;
  std::string_view id_marker;  // It may put an id between the name and `middle`.
  size_t id_length = 0;        // What the family's templates demand of a call's id.

  bool is_numbered = false;  // Kimi's: ":N" follows the name, and functions.NAME:N is the id.
  bool is_harmony = false;   // HarmonyParser reads it, and a call ends the reply.

  static constexpr std::string_view kJsonOpen = R"({"name": ")";

  // Whether a call is a JSON object that holds its name and its arguments.
  bool is_json() const { return open.ends_with(kJsonOpen); }
  std::string opening() const { return std::string(list_open).append(open); }
  // The first word of the opening. Empty where only a tool's name tells a call from other text.
  std::string marker() const;
  // `middle`; or where that is blank, the first byte of the arguments.
  std::string_view end_of_name() const;
  // All of a call that precedes its arguments.
  std::string head(const std::string& name) const;
  // The text from which on a constrained reply is held to a call of this tool.
  std::string trigger(const std::string& name) const;
  // Whether a model may make its calls without closing its reasoning.
  bool may_interrupt_reasoning() const {
    return list_open.empty() && !marker().empty() && !is_harmony;
  }
};

inline constexpr std::array kCallFormats{
    CallFormat{.names = "hermes qwen3_json granite4",
               .open = "<tool_call>\n{\"name\": \"",
               .middle = R"(", "arguments": )",
               .close = "}\n</tool_call>",
               .separator = "\n"},
    CallFormat{.names = "qwen3_coder qwen3_xml",
               .open = "<tool_call>\n<function=",
               .middle = ">\n",
               .arguments = grammar::Notation::kParameters,
               .close = "</function>\n</tool_call>",
               .separator = "\n",
               .other_open = "<function="},
    // Mistral's tokenizers up to version 7, and then the later ones.
    CallFormat{.names = "mistral",
               .list_open = "[TOOL_CALLS][",
               .open = CallFormat::kJsonOpen,
               .middle = R"(", "arguments": )",
               .close = "}",
               .separator = ", ",
               .list_close = "]",
               .id_length = 9},
    CallFormat{.names = "mistral",
               .open = "[TOOL_CALLS]",
               .middle = "[ARGS]",
               .id_marker = "[CALL_ID]",
               .id_length = 9},
    CallFormat{.names = "phi4_mini_json",
               .list_open = "functools[",
               .open = CallFormat::kJsonOpen,
               .middle = R"(", "arguments": )",
               .close = "}",
               .separator = ", ",
               .list_close = "]"},
    CallFormat{.names = "lfm2",
               .list_open = "<|tool_call_start|>[",
               .middle = "(",
               .arguments = grammar::Notation::kKeywords,
               .close = ")",
               .separator = ", ",
               .list_close = "]<|tool_call_end|>"},
    CallFormat{.names = "granite",
               .list_open = "<|tool_call|>[",
               .open = CallFormat::kJsonOpen,
               .middle = R"(", "arguments": )",
               .close = "}",
               .separator = ", ",
               .list_close = "]",
               .other_open = "<tool_call>[{"},
    CallFormat{.names = "gemma4",
               .open = "<|tool_call>call:",
               .arguments = grammar::Notation::kGemma,
               .close = "<tool_call|>"},
    CallFormat{.names = "openai",
               .open = "<|channel|>commentary to=functions.",
               .middle = " <|constrain|>json<|message|>",
               .is_harmony = true},
    CallFormat{.names = "deepseek_v3",
               .list_open = "<｜tool▁calls▁begin｜>",
               .open = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
               .middle = "\n```json\n",
               .close = "\n```<｜tool▁call▁end｜>",
               .separator = "\n",
               .list_close = "<｜tool▁calls▁end｜>"},
    CallFormat{.names = "deepseek_v31",
               .list_open = "<｜tool▁calls▁begin｜>",
               .open = "<｜tool▁call▁begin｜>",
               .middle = "<｜tool▁sep｜>",
               .close = "<｜tool▁call▁end｜>",
               .list_close = "<｜tool▁calls▁end｜>"},
    CallFormat{.names = "kimi_k2",
               .list_open = "<|tool_calls_section_begin|>",
               .open = "<|tool_call_begin|>functions.",
               .middle = "<|tool_call_argument_begin|>",
               .close = "<|tool_call_end|>",
               .list_close = "<|tool_calls_section_end|>",
               .is_numbered = true},
    CallFormat{.names = "glm45",
               .open = "<tool_call>",
               .middle = "\n",
               .arguments = grammar::Notation::kParameters,
               .tags = {"<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", "<>"},
               .close = "</tool_call>",
               .separator = "\n"},
    CallFormat{.names = "glm47",
               .open = "<tool_call>",
               .arguments = grammar::Notation::kParameters,
               .tags = {"<arg_key>", "</arg_key><arg_value>", "</arg_value>", "<>"},
               .close = "</tool_call>"},
    CallFormat{.names = "minimax_m2",
               .list_open = "<minimax:tool_call>\n",
               .open = "<invoke name=\"",
               .middle = "\">\n",
               .arguments = grammar::Notation::kParameters,
               .tags = {"<parameter name=\"", "\">", "</parameter>\n", "\">"},
               .close = "</invoke>\n",
               .list_close = "</minimax:tool_call>"},
    CallFormat{.names = "llama3_json llama4_json",
               .open = CallFormat::kJsonOpen,
               .middle = R"(", "parameters": )",
               .close = "}",
               .separator = "; ",
               .other_open = "<|python_tag|>{"},
    CallFormat{.names = "pythonic llama4_pythonic",
               .list_open = "[",
               .middle = "(",
               .arguments = grammar::Notation::kKeywords,
               .close = ")",
               .separator = ", ",
               .list_close = "]",
               .other_open = "<|python_start|>[",
               .other_close = "<|python_end|>"},
};

// The formats that go by this name.
std::vector<const CallFormat*> find_call_formats(std::string_view name);
inline const CallFormat& call_format(std::string_view name) {
  return *find_call_formats(name).at(0);
}

// The tools that one request offers.
struct Tools {
  const CallFormat* format;
  std::map<std::string, std::shared_ptr<const Json>> parameters;  // Schemas, by the tool's name.
};

// Each call is a name and an object of arguments.
std::string write_calls(const CallFormat& format,
                        std::span<const std::pair<std::string, Json>> calls);

std::string without_spaces(std::string_view text);

}  // namespace isoline::text
