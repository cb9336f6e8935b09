#pragma once

#include "text/grammar/json_schema.h"
#include "text/reply_parser.h"

// Grammars for the replies that ReplyParser reads.
namespace isoline::text {

// By the tool's name, what the strings in its arguments must match.
using StringGrammars = std::map<std::string, std::shared_ptr<const grammar::Grammar>>;

// One or more calls of these tools, with arguments that are valid under their schemas.
grammar::RuleId add_calls(grammar::Builder& builder, const Tools& tools, bool single,
                          grammar::JsonStyle style, const StringGrammars& strings = {});

// Free text, and then perhaps `calls`. Outside code, what opens as a call must be one.
grammar::RuleId add_text_with_calls(grammar::Builder& builder, const Tools& tools,
                                    grammar::RuleId calls, Reasoning reasoning = Reasoning::kNone,
                                    const ReasoningFormat& markers = kThinkTags);

// `content`, after the header that it needs in this format.
grammar::RuleId add_content(grammar::Builder& builder, Reasoning reasoning, grammar::RuleId content,
                            const ReasoningFormat& markers);

// Free reasoning, and then `answer`.
grammar::RuleId add_reasoning(grammar::Builder& builder, Reasoning reasoning,
                              grammar::RuleId answer, const ReasoningFormat& markers = kThinkTags);
// The same, but the reasoning may hold `calls` as drafts, or end the reply with them.
grammar::RuleId add_reasoning(grammar::Builder& builder, Reasoning reasoning,
                              grammar::RuleId answer, const Tools& tools, grammar::RuleId calls,
                              const ReasoningFormat& markers = kThinkTags);

}  // namespace isoline::text
