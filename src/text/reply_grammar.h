#pragma once

#include "text/grammar/json_schema.h"
#include "text/reply_parser.h"

// Grammars for the replies that ReplyParser reads.
namespace isoline::text {

// One or more calls of these tools, with arguments that are valid under their schemas.
grammar::RuleId add_calls(grammar::Builder& builder, const Tools& tools, bool single,
                          const grammar::JsonStyle& style);

// Free text, in which nothing opens as a call, and then perhaps `calls`.
grammar::RuleId add_text_with_calls(grammar::Builder& builder, const Tools& tools,
                                    grammar::RuleId calls);

// Free reasoning, and then `answer`. If there are `calls` with tags, they may cut it short.
grammar::RuleId add_reasoning(grammar::Builder& builder, Reasoning reasoning,
                              grammar::RuleId answer,
                              std::optional<grammar::RuleId> calls = std::nullopt);

}  // namespace isoline::text
